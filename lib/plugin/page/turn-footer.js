// The footer of each turn: its caption, and the controls that hide and restore the turn.

import {
  formatCount,
  getLabelProps,
  isEditingText,
  renderButton,
  renderTrashIcon,
  useConfirmation,
} from "./controls.js";
import { h, useEffect, useRef, useState } from "./host.js";
import { formatCaption } from "./turn-captions.js";
import { useTurnEdits } from "./turn-edits.js";
import { findHiddenRange, isRestorable, TurnStateLoader } from "./turn-states.js";

/** @typedef {import("./turn-states.js").TurnState} TurnState */

/** DSH adjusts the scroll position within this time after a row's height changes. */
const SCROLL_DELAY_MS = 100;

/** @param {import("./host.js").SlotProps & { turn: { turn: number } }} props */
export function TurnFooter(props) {
  const { t } = props;
  const { turn } = props.turn;
  const { loader, turns, focusTurn, isDeleted } = TurnStateLoader.useSnapshot(props);
  const turnState = turns.get(turn);
  const isHidden = turnState?.state === "hidden";
  // DSH loads the latest turns first, so the last turn of a hidden range shows the range's footer.
  const { firstTurn, lastTurn } = findHiddenRange(turns, turn);

  const footerRef = useRef(/** @type {HTMLElement | null} */ (null));
  const focusFooter = () =>
    footerRef.current?.querySelector("button")?.focus({ preventScroll: true });
  const retainFocus = () => footerRef.current?.contains(document.activeElement) && focusFooter();
  const revealFooter = () =>
    void setTimeout(() => footerRef.current?.scrollIntoView({ block: "nearest" }), SCROLL_DELAY_MS);
  const { promptKey, setPromptKey, canConfirm } = useConfirmation(footerRef);
  const stateKey = `${firstTurn}:${turnState?.state}:${turnState?.hiddenCalls}`;
  const edits = useTurnEdits(props, loader, stateKey, retainFocus);
  const [isExpanded, setIsExpanded] = useState(false);
  useEffect(() => {
    if (promptKey || edits.refusal || isExpanded) revealFooter();
  }, [promptKey, edits.refusal, isExpanded]);
  useEffect(() => {
    if (!isHidden) setIsExpanded(false);
  }, [isHidden]);
  const wasEdited = turn === lastTurn && firstTurn <= focusTurn && focusTurn <= lastTurn;
  useEffect(() => {
    if (!wasEdited) return;
    loader.clearFocusTurn();
    // The focus stays where the user has moved it during the edit.
    if (document.activeElement?.matches("body, .plumbing-footer *")) focusFooter();
    revealFooter();
  }, [loader, wasEdited]);

  /** @param {string} key "" closes the prompt */
  const showPrompt = (key) => (retainFocus(), setPromptKey(key));
  /** @type {(action: string, first?: number, last?: number) => void} */
  const runAction = (action, first = firstTurn, last = lastTurn) => {
    showPrompt("");
    edits.runEdit({ action, firstTurn: first, lastTurn: last, checkThreshold: true });
  };
  const options = turnState && !isDeleted && !isHidden ? listHideOptions(t, turnState, turns) : [];
  /** @param {ReturnType<typeof listHideOptions>[number]} option */
  const renderOption = ({ action, text, confirmText }) => {
    const isConfirming = promptKey === action;
    if (promptKey !== "options" && !isConfirming) return null;
    const onClick = () => (confirmText && !isConfirming ? setPromptKey(action) : runAction(action));
    const optionProps = { key: action, onClick, disabled: isConfirming && !canConfirm };
    return renderButton("danger", optionProps, isConfirming ? confirmText : text);
  };
  const hideButtonProps = {
    ...getLabelProps(t("hideTurn", { turn })),
    "aria-expanded": Boolean(promptKey),
    disabled: edits.isPending,
    onClick: () => showPrompt(promptKey ? "" : "options"),
  };
  const undoButtonProps = { disabled: edits.isPending, onClick: () => runAction("undo") };
  const expandButtonProps = {
    "aria-expanded": isExpanded,
    onClick: () => setIsExpanded(!isExpanded),
  };
  const canUndo = !isDeleted && turn === lastTurn && isRestorable(turnState);
  const canExpand = canUndo && firstTurn < turn;
  const listRangeTurns = () =>
    [...turns.values()].filter((other) => firstTurn <= other.turn && other.turn <= turn);
  /** @param {TurnState} hiddenTurn */
  const renderRangeRow = (hiddenTurn) =>
    renderHiddenTurn(t, hiddenTurn, edits.isPending, (action) =>
      runAction(action, hiddenTurn.turn, hiddenTurn.turn),
    );
  return h(
    "div",
    {
      ref: footerRef,
      className: `plumbing-line plumbing-footer ${isHidden ? "plumbing-hidden" : ""}`,
      "data-plumbing-hidden": isHidden ? turn : undefined,
      onKeyDown: (/** @type {KeyboardEvent} */ event) =>
        event.key === "Escape" && (showPrompt(""), edits.dismissRefusal()),
      // A click leaves the focus in the composer, where the next keys belong.
      onMouseDown: (/** @type {MouseEvent} */ event) => isEditingText() && event.preventDefault(),
    },
    turn === lastTurn && h("span", null, formatCaption(t, turnState, firstTurn, turn)),
    options.length > 0 && renderButton("", hideButtonProps, renderTrashIcon()),
    canUndo && renderButton("strong", undoButtonProps, t("undo")),
    canExpand && renderButton("", expandButtonProps, t("listTurns")),
    options.map(renderOption),
    canExpand && isExpanded && h("ul", null, listRangeTurns().map(renderRangeRow)),
    edits.refusalLine,
    isHidden && h("style", null, buildCollapseRule(Number(turn), turn === lastTurn)),
  );
}

/**
 * Returns the ways to hide `turnState` that would succeed. One that hides other turns too has a
 * `confirmText`.
 * @param {import("./host.js").Translator} t
 * @param {TurnState} turnState
 * @param {Map<number, TurnState>} turns
 */
function listHideOptions(t, { turn, actions, workTokens, summaryTurns }, turns) {
  const count = [...turns.values()].filter(
    (other) => other.turn >= turn && other.state !== "hidden",
  ).length;
  /** @type {{ action: string, text: string, confirmText?: string }[]} */
  const options = [];
  if (actions.includes("hide")) options.push({ action: "delete", text: t("delete") });
  if (actions.includes("hide-work")) {
    options.push({ action: "work", text: t("work", { count: formatCount(workTokens) }) });
  }
  if (actions.includes("hide-with-summary")) {
    const confirmText = t("confirmWithSummary", { turns: summaryTurns });
    options.push({ action: "delete-with-summary", text: t("withSummary"), confirmText });
  }
  if (actions.includes("truncate") && count > 1) {
    const confirmText = t("confirmTruncate", { count });
    options.push({ action: "truncate", text: t("truncate"), confirmText });
  }
  return options;
}

/**
 * Renders one turn of an expanded hidden range.
 * @param {import("./host.js").Translator} t
 * @param {TurnState} turnState
 * @param {boolean} disabled
 * @param {(action: string) => void} runAction
 */
function renderHiddenTurn(
  t,
  { turn, prompt, hiddenTokens, actions, summaryTurns },
  disabled,
  runAction,
) {
  const isAlone = actions.includes("restore");
  const label = isAlone ? t("restoreTurn", { turn }) : t("restoreTurns", { turns: summaryTurns });
  const onClick = () => runAction(isAlone ? "restore" : "restore-with-summary");
  return h(
    "li",
    { key: turn, className: "plumbing-line plumbing-row" },
    h("span", null, t("turn", { turn })),
    h("span", { className: "plumbing-label" }, prompt),
    h("span", null, t("tokens", { count: formatCount(hiddenTokens) })),
    (isAlone || actions.includes("restore-with-summary")) &&
      renderButton(
        "strong",
        { ...getLabelProps(label), disabled, onClick },
        isAlone ? t("restore") : label,
      ),
  );
}

/**
 * Collapses the rows of `turn` to zero height. With `display: none` they would have no position,
 * which DSH needs to scroll to the turn.
 * @param {number} turn
 * @param {boolean} showsFooter
 */
function buildCollapseRule(turn, showsFooter) {
  // Scoped to this chat, because a side pane can show another session's turn of the same number.
  const footer = `[data-plumbing-hidden="${turn}"]`;
  const rows = `[data-slot="conversation.chat.flow"]:has(${footer})
    [data-chat-turn="${turn}"]${showsFooter ? `:not(:has(${footer}))` : ""}`;
  return `${rows} { height: 0 !important; margin: 0 !important; padding: 0 !important; }
    ${rows} > * { display: none !important; }`;
}
