// The notice above the composer, for a condition of the whole session.

import { renderAlert } from "./controls.js";
import { createPortal, h, React, useEffect, useState } from "./host.js";
import { disableComposer } from "./rewrites.js";
import { TurnStateLoader } from "./turn-states.js";

/** @param {import("./host.js").SlotProps} props */
export function SessionNotice(props) {
  const { sessionId, t } = props;
  const { isDeleted, forkFailed, loadError } = TurnStateLoader.useSnapshot(props);
  const [marker, setMarker] = useState(/** @type {HTMLElement | null} */ (null));
  useEffect(() => void (isDeleted && disableComposer(sessionId)), [sessionId, isDeleted]);
  const cause = isDeleted ? "sessionDeleted" : forkFailed && "forkFailed";
  if (!cause && !loadError) return null;
  const notice = h(
    "div",
    { className: "plumbing-notice" },
    cause
      ? renderAlert(t, { cause })
      : h("span", { role: "status", className: "plumbing-error" }, t(getLoadErrorKey(loadError))),
  );
  // DSH hides this slot while it shows a read-only composer or a question in the same container.
  const container = marker?.closest("[data-composer-seat]");
  return h(
    React.Fragment,
    null,
    h("span", { ref: setMarker, hidden: true }),
    container && createPortal ? createPortal(notice, container) : notice,
  );
}

/** @param {Error | null} error */
function getLoadErrorKey(error) {
  return error?.cause === "missing" || error?.cause === "login" ? error.cause : "retrying";
}
