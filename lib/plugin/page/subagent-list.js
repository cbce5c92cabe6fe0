// Lists a session's subagents and its trash, with buttons to delete, undo and restore.

import {
  getLabelProps,
  renderAlert,
  renderButton,
  renderLine,
  renderTrashIcon,
  useConfirmation,
} from "./controls.js";
import { h, React, requestJson, useEffect, useRef, useState } from "./host.js";
import { activityCounter, refreshRewrites, useEditError, useHomePolling } from "./rewrites.js";

/** @typedef {{ id: string, parentId: string, label: string | null, active: number | null }} Subagent */
/**
 * @typedef {Subagent & { mode: string | null, depth: number, activity: string, present: boolean }} SubagentRow
 */
/** @typedef {Subagent & { size: number }} Subtree `size` counts the root and its descendants */

/**
 * @param {string} route
 * @param {object} [body]
 */
const requestSubagentRoute = (route, body) =>
  requestJson(`dsh-plugin-subagent-delete/${route}`, body);

/** @type {(parentSessionId: string) => Promise<Subagent[]>} */
export const fetchTrash = async (parentSessionId) =>
  (await requestSubagentRoute(`trash?${new URLSearchParams({ parentSessionId })}`)).subagents;

/** @param {string} parentSessionId */
async function fetchRows(parentSessionId) {
  const query = new URLSearchParams({
    parentSessionId,
    includeAbsent: "true",
    includeTime: "true",
  });
  /** @type {{ subagents: SubagentRow[] }} */
  const { subagents } = await requestSubagentRoute(`list?${query}`);
  return subagents.filter((row) => row.mode !== "external");
}

/**
 * Loads the subagents and the trash, again after every change. `deletedSubtrees` are the subtrees
 * last passed to `recordDeletion` that are still in the trash.
 * @param {string} sessionId
 * @param {number} rowCount
 */
function useSubagents(sessionId, rowCount) {
  const [snapshot, setSnapshot] = useState({
    rows: /** @type {SubagentRow[] | null} */ (null),
    trash: /** @type {Subagent[]} */ ([]),
    deletedSubtrees: /** @type {Subtree[]} */ ([]),
    loadError: /** @type {Error | null} */ (null),
  });
  const subtreesRef = useRef(/** @type {Subtree[]} */ ([]));
  const activityCount = activityCounter.useValue();
  useHomePolling();
  useEffect(() => {
    let isCurrent = true;
    const subtrees = subtreesRef.current;
    Promise.all([fetchRows(sessionId), fetchTrash(sessionId)]).then(
      ([rows, trash]) => {
        // A load that started before a deletion finished may lack its entries in the trash.
        if (!isCurrent || subtrees !== subtreesRef.current) return;
        const deletedSubtrees = subtrees.filter(({ id }) => trash.some((item) => item.id === id));
        subtreesRef.current = deletedSubtrees;
        setSnapshot({ rows, trash, deletedSubtrees, loadError: null });
      },
      (loadError) => isCurrent && setSnapshot((oldSnapshot) => ({ ...oldSnapshot, loadError })),
    );
    return () => void (isCurrent = false);
  }, [sessionId, rowCount, activityCount]);
  const recordDeletion = (/** @type {Subtree[]} */ subtrees) => (subtreesRef.current = subtrees);
  return { ...snapshot, recordDeletion };
}

/** Before the focused row is removed, focuses the nearest row outside its subtree. */
function focusAdjacentRow() {
  const focusedRow = document.activeElement?.closest("li");
  const rows = /** @type {HTMLElement[]} */ ([...(focusedRow?.parentElement?.children ?? [])]);
  const index = rows.findIndex((row) => row === focusedRow);
  const getIndent = (/** @type {HTMLElement} */ row) => parseInt(row.style.marginLeft);
  const adjacentRow =
    rows.slice(index + 1).find((row) => getIndent(row) <= getIndent(rows[index])) ??
    rows[index - 1];
  adjacentRow?.querySelector("button")?.focus();
}

/**
 * Returns the time and the id prefix of `subagent` if another of `subagents` has its label.
 * @param {Subagent} subagent
 * @param {Subagent[]} subagents
 */
function formatQualifier({ id, label, active }, subagents) {
  if (!label || !subagents.some((other) => other.label === label && other.id !== id)) return "";
  const locale = document.documentElement.lang || undefined;
  const time =
    active && new Date(active).toLocaleString(locale, { dateStyle: "short", timeStyle: "medium" });
  return [time, id.replace(/^session-/, "").slice(0, 8)].filter(Boolean).join(" · ");
}

/** @param {import("./host.js").SlotProps & { rowCount: number }} props */
export function SubagentList({ sessionId, t, rowCount }) {
  const { rows, trash, deletedSubtrees, loadError, recordDeletion } = useSubagents(
    sessionId,
    rowCount,
  );
  const [editError, setEditError] = useEditError();
  const [pendingKeys, setPendingKeys] = useState(/** @type {string[]} */ ([]));
  const [isTrashVisible, setIsTrashVisible] = useState(false);
  const promptRef = useRef(/** @type {HTMLElement | null} */ (null));
  const { promptKey, setPromptKey, canConfirm } = useConfirmation(promptRef);

  /** @type {(key: string, edit: () => Promise<unknown>) => Promise<void>} */
  const runEdit = async (key, edit) => {
    focusAdjacentRow();
    setPromptKey("");
    setEditError(null);
    setPendingKeys((keys) => [...keys, key]);
    const error = await edit().then(
      () => null,
      (error) => error,
    );
    await refreshRewrites();
    if (error) setEditError(error);
    setPendingKeys((keys) => keys.filter((otherKey) => otherKey !== key));
  };
  /** @type {(key: string, subagents: Subagent[]) => void} */
  const restoreSubagents = (key, subagents) =>
    runEdit(key, async () => {
      for (const { id, parentId } of subagents) {
        await requestSubagentRoute("restore", { parentSessionId: parentId, subagentId: id });
      }
    });
  /** @type {(id: string) => number} */
  const countDescendants = (id) =>
    (rows ?? [])
      .filter((row) => row.parentId === id)
      .reduce((sum, row) => sum + 1 + countDescendants(row.id), 0);
  /**
   * Renders a button that prompts on the first click and sends `request` on the second. `rootRows`
   * are the roots of the deleted subtrees, which the undo button restores.
   * @param {{ key: string, route: string, body: object, rootRows: SubagentRow[] }} request
   * @param {{ label?: string, content: import("react").ReactNode, confirmText: string }} appearance
   */
  const renderDeleteButton = ({ key, route, body, rootRows }, { label, content, confirmText }) => {
    const sendRequest = async () => {
      await requestSubagentRoute(route, body);
      recordDeletion(rootRows.map((row) => ({ ...row, size: 1 + countDescendants(row.id) })));
    };
    if (promptKey === key) {
      const onClick = () => runEdit(key, sendRequest);
      return renderButton(
        "danger",
        { ref: promptRef, disabled: !canConfirm, onClick },
        confirmText,
      );
    }
    const props = { disabled: pendingKeys.includes(key), onClick: () => setPromptKey(key) };
    return renderButton(
      label ? "" : "strong",
      { ...props, ...(label && getLabelProps(label)) },
      content,
    );
  };
  const allSubagents = [...(rows ?? []), ...trash];
  /** @param {Subagent} subagent */
  const formatName = (subagent) => {
    const qualifier = formatQualifier(subagent, allSubagents);
    return `${subagent.label ?? subagent.id}${qualifier && ` (${qualifier})`}`;
  };
  /** @type {(subagent: Subagent, depth: number, ...children: import("react").ReactNode[]) => any} */
  const renderListItem = (subagent, depth, ...children) =>
    h(
      "li",
      { key: subagent.id, className: "plumbing-line", style: { marginLeft: depth * 14 - 14 } },
      h(
        "span",
        { className: "plumbing-label" },
        subagent.label ?? subagent.id,
        h("small", null, formatQualifier(subagent, allSubagents)),
      ),
      ...children,
    );
  /** @param {SubagentRow} row */
  const renderSubagentRow = (row) => {
    const body = { parentSessionId: sessionId, subagentId: row.id, recursive: true };
    const descendantCount = promptKey === row.id && countDescendants(row.id);
    const appearance = {
      label: t("remove", { label: formatName(row) }),
      content: renderTrashIcon(),
      confirmText: descendantCount ? t("confirmTree", { count: descendantCount }) : t("confirm"),
    };
    const request = { key: row.id, route: "delete", body, rootRows: [row] };
    return renderListItem(
      row,
      row.depth,
      t(row.present ? row.activity : "absent"),
      renderDeleteButton(request, appearance),
    );
  };
  /** @param {Subagent} subagent */
  const renderTrashRow = (subagent) => {
    const props = {
      ...getLabelProps(t("restoreOne", { label: formatName(subagent) })),
      disabled: pendingKeys.includes(subagent.id),
      onClick: () => restoreSubagents(subagent.id, [subagent]),
    };
    return renderListItem(subagent, 1, renderButton("strong", props, t("restore")));
  };

  const rootRows = (rows ?? []).filter((row) => row.depth === 1);
  const deleteAllButton = renderDeleteButton(
    { key: "all", route: "cleanup", body: { sessionId }, rootRows },
    { content: t("cleanAll"), confirmText: t("confirmAll", { count: rows?.length }) },
  );
  const undoProps = {
    disabled: pendingKeys.includes("undo"),
    onClick: () => restoreSubagents("undo", deletedSubtrees),
  };
  const trashToggleProps = {
    "aria-expanded": isTrashVisible,
    onClick: () => setIsTrashVisible(!isTrashVisible),
  };
  return h(
    React.Fragment,
    null,
    rootRows.length > 0 && h("ul", null, rows?.map(renderSubagentRow)),
    deletedSubtrees.length > 0 &&
      renderLine(
        t("deleted", { count: deletedSubtrees.reduce((sum, { size }) => sum + size, 0) }),
        renderButton("strong", undoProps, t("undo")),
      ),
    renderLine(
      t(rows?.length === 0 ? "noSubagents" : "trashHint"),
      trash.length > 0 && renderButton("", trashToggleProps, t("trash", { count: trash.length })),
      rootRows.length > 0 && deleteAllButton,
      renderAlert(t, editError ?? loadError),
    ),
    isTrashVisible && trash.length > 0 && h("ul", null, trash.map(renderTrashRow)),
  );
}
