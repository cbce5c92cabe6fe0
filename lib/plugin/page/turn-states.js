// Loads the turn states of a session. All turn footers of the session share one request.

import { createStore, requestJson, useEffect } from "./host.js";
import { connectionCounter, refreshRewrites, rewriteStore } from "./rewrites.js";

/**
 * @typedef {object} TurnState an output record of dsh-turns
 * @property {number} turn
 * @property {string} state
 * @property {number} startSeq
 * @property {string | null} prompt
 * @property {string | null} promptState
 * @property {string | null} answerState
 * @property {number} tokens
 * @property {number} visibleTokens
 * @property {number} hiddenTokens
 * @property {number} visibleCalls
 * @property {string | null} summaryTurns
 * @property {number} workTokens
 * @property {number} hiddenCalls
 * @property {string[]} actions the edits that would succeed
 */
/**
 * @typedef {object} TurnSnapshot
 * @property {Map<number, TurnState>} turns
 * @property {boolean} forkFailed
 * @property {Error | null} loadError set if the latest load failed, so `turns` may be stale
 * @property {number} focusTurn the edited turn until its footer has taken the focus, otherwise 0
 */
/** @typedef {{ action: string, firstTurn: number, lastTurn: number, checkThreshold: boolean }} TurnEdit */

const LOAD_DEBOUNCE_MS = 20;
const RETRY_DELAY_MS = 2000;
const FOCUS_TIMEOUT_MS = 1000;

export class TurnStateLoader {
  /** @type {Map<string, TurnStateLoader>} */
  static loadersBySessionId = new Map();

  snapshotStore = createStore(
    /** @type {TurnSnapshot} */ ({
      turns: new Map(),
      forkFailed: false,
      loadError: null,
      focusTurn: 0,
    }),
  );
  pendingEditCount = 0;
  latestLoadId = 0;
  timerId = 0;
  /** The highest `plumbingRevision` seen. -1 forces a load at the next `loadIfStale`. */
  revisionSeq = -1;
  /** Identifies the latest rewrite and connection seen. */
  revisionId = "";

  /** @param {string} sessionId */
  constructor(sessionId) {
    this.sessionId = sessionId;
  }

  /** @param {import("./host.js").SlotProps} props */
  static useSnapshot({ sessionId, useProjection }) {
    const { loadersBySessionId } = TurnStateLoader;
    const loader = loadersBySessionId.get(sessionId) ?? new TurnStateLoader(sessionId);
    loadersBySessionId.set(sessionId, loader);
    const revisionSeq = useProjection("plumbingRevision") ?? 0;
    const rewrite = rewriteStore.useValue()[sessionId];
    const { stamp = "", isGone = false } = rewrite ?? {};
    const revisionId = `${connectionCounter.useValue()}:${stamp}`;
    useEffect(() => {
      if (!isGone) loader.loadIfStale(revisionSeq, revisionId);
    }, [loader, revisionSeq, revisionId, isGone]);
    const snapshot = loader.snapshotStore.useValue();
    return { loader, isDeleted: isGone || snapshot.loadError?.cause === "not-found", ...snapshot };
  }

  clearFocusTurn() {
    const snapshot = this.snapshotStore.getValue();
    if (snapshot.focusTurn) this.snapshotStore.setValue({ ...snapshot, focusTurn: 0 });
  }

  /**
   * @param {number} revisionSeq decreases only after a rewrite, which also changes `revisionId`
   * @param {string} revisionId
   */
  loadIfStale(revisionSeq, revisionId) {
    const isStale = revisionSeq > this.revisionSeq || revisionId !== this.revisionId;
    // A pending `editTurns` call loads the states once, when it finishes.
    if (isStale && this.pendingEditCount === 0) this.scheduleLoad(LOAD_DEBOUNCE_MS);
    this.revisionSeq = Math.max(revisionSeq, this.revisionSeq);
    this.revisionId = revisionId;
  }

  /** @param {number} delayMs */
  scheduleLoad(delayMs) {
    window.clearTimeout(this.timerId);
    this.timerId = window.setTimeout(() => this.loadStates(), delayMs);
  }

  async loadStates(focusTurn = 0) {
    const { snapshotStore } = this;
    const loadId = ++this.latestLoadId;
    try {
      /** @type {{ value: { states: TurnState[], forkFailed: boolean } }} */
      const { value } = await requestJson("dsh-turn-eraser", {
        action: "states",
        sessionId: this.sessionId,
      });
      const turns = new Map(value.states.map((turnState) => [turnState.turn, turnState]));
      if (loadId === this.latestLoadId) {
        snapshotStore.setValue({ turns, forkFailed: value.forkFailed, loadError: null, focusTurn });
        // The footer of a turn that is loaded later must not take the focus then.
        if (focusTurn)
          setTimeout(() => loadId === this.latestLoadId && this.clearFocusTurn(), FOCUS_TIMEOUT_MS);
      }
    } catch (error) {
      if (loadId !== this.latestLoadId || rewriteStore.getValue()[this.sessionId]?.isGone) return;
      const loadError = /** @type {Error} */ (error);
      snapshotStore.setValue({ ...snapshotStore.getValue(), loadError });
      // The restore of a deleted session changes `revisionId`, so that needs no retry.
      if (snapshotStore.hasListeners() && loadError.cause !== "not-found")
        this.scheduleLoad(RETRY_DELAY_MS);
      else this.revisionSeq = -1;
    }
  }

  /**
   * Returns the size that the context would reach, if `checkThreshold` prevented the edit.
   * @param {TurnEdit} edit
   * @returns {Promise<import("../restores.js").ContextSize | undefined>}
   */
  async editTurns({ action, firstTurn, lastTurn, checkThreshold }) {
    this.pendingEditCount += 1;
    let focusTurn = 0;
    try {
      const { value } = await requestJson("dsh-turn-eraser", {
        action,
        sessionId: this.sessionId,
        target: { turn: firstTurn, through: lastTurn },
        checkThreshold,
      });
      if (!value.crossing) focusTurn = value.turns?.at(-1) ?? lastTurn;
      return value.crossing;
    } finally {
      await refreshRewrites();
      const seqBeforeLoad = this.revisionSeq;
      await this.loadStates(focusTurn);
      this.pendingEditCount -= 1;
      if (this.revisionSeq > seqBeforeLoad) this.scheduleLoad(LOAD_DEBOUNCE_MS);
    }
  }
}

/** @param {TurnState | undefined} turnState */
export const isRestorable = (turnState) =>
  Boolean(turnState?.actions.some((action) => action.startsWith("restore") || action === "undo"));

/**
 * Returns the inclusive range of consecutive hidden turns that share a footer and an undo button
 * with `turn`. If `turn` is not hidden, the range contains only `turn`.
 * @param {Map<number, TurnState>} turns
 * @param {number} turn
 */
export function findHiddenRange(turns, turn) {
  const turnState = turns.get(turn);
  /** @param {number} otherTurn */
  const isInRange = (otherTurn) =>
    turnState?.state === "hidden" &&
    turns.get(otherTurn)?.state === "hidden" &&
    isRestorable(turns.get(otherTurn)) === isRestorable(turnState);
  let [firstTurn, lastTurn] = [turn, turn];
  while (isInRange(firstTurn - 1)) firstTurn -= 1;
  while (isInRange(lastTurn + 1)) lastTurn += 1;
  return { firstTurn, lastTurn };
}
