// The subagent menu's button in the session header.

import { renderTrashIcon } from "./controls.js";
import { h, React, useEffect, useState } from "./host.js";
import { PopupMenu } from "./popup.js";
import { connectionCounter, homeStampStore } from "./rewrites.js";
import { fetchTrash, SubagentList } from "./subagent-list.js";

/** @param {import("./host.js").SlotProps} props */
export function SubagentMenu(props) {
  const { sessionId, t } = props;
  const rowCount = props.useProjection("subagentCatalog")?.length ?? 0;
  const hasTrash = useHasTrash(sessionId, rowCount);
  const menuProps = {
    label: t("subagents"),
    buttonContent: h(
      React.Fragment,
      null,
      renderTrashIcon(),
      h("span", { className: "plumbing-wide" }, t("cleanUp")),
    ),
    isAvailable: rowCount > 0 || hasTrash,
  };
  return h(PopupMenu, menuProps, h(SubagentList, { ...props, key: sessionId, rowCount }));
}

/**
 * Returns whether the session has deleted subagents. Reads the trash only if `rowCount` is 0.
 * @param {string} sessionId
 * @param {number} rowCount
 */
function useHasTrash(sessionId, rowCount) {
  const [hasTrash, setHasTrash] = useState(false);
  const [homeStamp, connectionCount] = [homeStampStore.useValue(), connectionCounter.useValue()];
  useEffect(() => {
    if (rowCount > 0) return;
    let isCurrent = true;
    fetchTrash(sessionId)
      .catch(() => [])
      .then((trash) => isCurrent && setHasTrash(trash.length > 0));
    return () => void (isCurrent = false);
  }, [sessionId, rowCount, homeStamp, connectionCount]);
  return hasTrash;
}
