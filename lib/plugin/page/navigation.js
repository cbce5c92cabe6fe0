// Adapts DSH's turn rail and its "Load earlier" button to hidden turns.

import { h, useEffect, useRef } from "./host.js";
import { getOldestLoadedSeq, loadHistoryThrough } from "./rewrites.js";
import { findHiddenRange, TurnStateLoader } from "./turn-states.js";

/** @typedef {Map<number, import("./turn-states.js").TurnState>} TurnsByNumber */

/**
 * When a page of history ends inside the hidden range at which it started, nothing visible was
 * loaded. This then loads on to the turn before that range.
 * @param {import("./host.js").SlotProps} props
 * @param {TurnsByNumber} turns
 */
function useHiddenRangePaging({ sessionId, useSession }, turns) {
  const isLoading = useSession?.((session) => session.loadingOlder);
  const pageStartRef = useRef(/** @type {{ sessionId: string, seq?: number } | null} */ (null));
  useEffect(() => {
    const seq = getOldestLoadedSeq(sessionId);
    if (isLoading) return void (pageStartRef.current = { sessionId, seq });
    const pageStart = pageStartRef.current;
    pageStartRef.current = null;
    if (pageStart?.sessionId !== sessionId || !seq || !pageStart.seq || seq >= pageStart.seq)
      return;
    const findTurn = (/** @type {number} */ eventSeq) =>
      [...turns.values()].findLast(({ startSeq }) => startSeq <= eventSeq);
    const [oldestTurn, newestTurn] = [findTurn(seq), findTurn(pageStart.seq - 1)];
    if (oldestTurn?.state !== "hidden" || !newestTurn) return;
    const { firstTurn, lastTurn } = findHiddenRange(turns, oldestTurn.turn);
    if (newestTurn.turn <= lastTurn) {
      loadHistoryThrough(sessionId, turns.get(firstTurn - 1)?.startSeq ?? 0);
    }
  }, [sessionId, isLoading]);
}

/** @param {string} text */
const formatCssString = (text) => `"${CSS.escape(text)}"`;

/**
 * Replaces the rail's preview of each hidden turn with a caption.
 * @param {import("./host.js").SlotProps} props
 */
export function HiddenTurnNavigation(props) {
  const { sessionId, t } = props;
  const { turns } = TurnStateLoader.useSnapshot(props);
  useHiddenRangePaging(props, turns);
  // The rail has one mark for each entry of the outline, and only the previewed mark is described.
  const outline = props.useProjection("turnOutline");
  /** @type {{ turn: number }[]} */
  const marks = Array.isArray(outline) ? outline : [...turns.values()];
  const rules = marks.map(({ turn }, index) => {
    if (turns.get(turn)?.state !== "hidden") return "";
    const preview = `[data-conversation-session=${formatCssString(sessionId)}]
      nav:has([data-index="${index}"][aria-describedby]) > [role="tooltip"]`;
    return `${preview} > * { display: none; }
      ${preview}::before { content: ${formatCssString(t("hidden", { turn }))}; font-size: 12px; }`;
  });
  return h("style", null, rules.join(""));
}
