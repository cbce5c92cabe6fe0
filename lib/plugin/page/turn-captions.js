// Describes what the model sees of a turn.

import { formatCount } from "./controls.js";
import { isRestorable } from "./turn-states.js";

/** @typedef {import("./turn-states.js").TurnState} TurnState */

/**
 * @param {import("./host.js").Translator} t
 * @param {TurnState} turnState of a turn that a summary covers, at least in part
 */
function formatSummaryState(t, { promptState, answerState, visibleCalls, visibleTokens }) {
  if (!visibleTokens) return t("compacted");
  const parts = [
    promptState === "visible" && t("partPrompt"),
    visibleCalls > 0 && t(visibleCalls === 1 ? "partCall" : "partCalls", { count: visibleCalls }),
    answerState === "visible" && t("partAnswer"),
  ].filter(Boolean);
  return t("partlyCompacted", { parts: parts.join(t("separator")) || t("partOther") });
}

/**
 * @param {import("./host.js").Translator} t
 * @param {TurnState | undefined} turnState
 * @param {number} firstTurn the start of the hidden range that ends at `turn`
 * @param {number} turn
 */
export function formatCaption(t, turnState, firstTurn, turn) {
  if (!turnState) return t("turn", { turn });
  const { state, summaryTurns, hiddenCalls } = turnState;
  if (state === "hidden") {
    const caption = t(firstTurn < turn ? "hiddenRange" : "hidden", { first: firstTurn, turn });
    return isRestorable(turnState) ? caption : `${caption} ${t("irreversible")}`;
  }
  // `tokens` of a summary's first turn includes the summary.
  const tokens = summaryTurns ? turnState.visibleTokens : turnState.tokens;
  const parts = [
    t("turn", { turn }),
    tokens && t("tokens", { count: formatCount(tokens) }),
    summaryTurns && formatSummaryState(t, turnState),
    hiddenCalls
      ? t("hiddenCalls", { count: hiddenCalls })
      : state === "partly-hidden" && t("partlyHidden"),
  ];
  return parts.filter(Boolean).join(" · ");
}
