// Hides and restores turns, with the request and response format of dsh-turn-eraser's route.

import { CommandError, formatValue, requireId } from "./commands.js";
import { listReceiptTurns, planTurnRestore } from "./restores.js";

/**
 * @typedef {object} TurnRecord an output record of dsh-turns
 * @property {number} turn
 * @property {number} startSeq
 * @property {number | null} endSeq
 * @property {string} state
 * @property {string | null} summaryTurns
 * @property {string[]} actions
 */
/** @typedef {import("./restores.js").TurnReceipt} TurnReceipt */
/** @typedef {{ turn?: unknown, through?: unknown, seq?: unknown, messageId?: unknown }} TurnTarget */

/** @type {Map<unknown, string[]>} the flags of dsh-tombstone */
const HIDE_FLAGS_BY_ACTION = new Map([
  ["delete", ["--turn"]],
  ["work", ["--work", "--turn"]],
  ["truncate", ["--from"]],
  ["delete-with-summary", ["--with-summary", "--turn"]],
]);
/** @type {unknown[]} */
const EDIT_ACTIONS = [...HIDE_FLAGS_BY_ACTION.keys(), "restore", "restore-with-summary", "undo"];

/** @type {(firstTurn: number, lastTurn: number) => string} */
const formatTurnRange = (firstTurn, lastTurn) =>
  lastTurn > firstTurn ? `${firstTurn}-${lastTurn}` : `${firstTurn}`;

export class TurnService {
  /**
   * @param {import("./dsh.js").Context} ctx
   * @param {import("./commands.js").CommandRunner} commandRunner
   * @param {import("./forks.js").ForkService} forkService
   * @param {import("./restores.js").RestoreService} restoreService
   */
  constructor(ctx, commandRunner, forkService, restoreService) {
    this.ctx = ctx;
    this.commandRunner = commandRunner;
    this.forkService = forkService;
    this.restoreService = restoreService;
  }

  /**
   * @param {{ action?: unknown, sessionId?: unknown, target?: TurnTarget, checkThreshold?: unknown }} request
   */
  async handleRequest(request) {
    const { action, target } = request;
    const sessionId = requireId(request.sessionId, "sessionId");
    if (action === "hidden") {
      const records = await this.listTurns(sessionId);
      return { turns: records.filter(({ state }) => state === "hidden").map(({ turn }) => turn) };
    } else if (action === "states") {
      const states = await this.listStates(sessionId);
      await this.addUndoActions(sessionId, states);
      return { states, forkFailed: this.forkService.hasPendingFork(sessionId) };
    } else if (!EDIT_ACTIONS.includes(action)) {
      throw new CommandError(
        "usage",
        `action must be ${EDIT_ACTIONS.join(", ")}, hidden or states, got ${formatValue(action)}`,
      );
    }
    const turn = await this.resolveTarget(sessionId, target ?? {});
    const lastTurn = Number(target?.through) > turn ? Number(target?.through) : turn;
    let receipts;
    if (HIDE_FLAGS_BY_ACTION.has(action)) {
      receipts = await this.hideTurns(sessionId, formatTurnRange(turn, lastTurn), action);
    } else {
      const plan = await this.planRestore(sessionId, action, turn, lastTurn);
      const crossing =
        request.checkThreshold === true && (await this.restoreService.findThresholdCrossing(plan));
      if (crossing) return { action, seq: null, turn, removed: [], crossing };
      receipts = await this.restoreService.runPlan(plan);
    }
    const removed = receipts.flatMap((receipt) => receipt.removed ?? []);
    const result = { action, seq: receipts[0]?.seq ?? null, turn, removed };
    return action === "undo" ? { ...result, turns: listReceiptTurns(receipts) } : result;
  }

  /**
   * @param {string} sessionId
   * @param {string} turnList the value of dsh-tombstone's `--turn`
   * @param {unknown} [action] a key of `HIDE_FLAGS_BY_ACTION`
   * @returns {Promise<TurnReceipt[]>}
   */
  hideTurns(sessionId, turnList, action = "delete") {
    const flags = [...(HIDE_FLAGS_BY_ACTION.get(action) ?? []), turnList];
    return this.commandRunner.runOnSession("dsh-tombstone", sessionId, flags);
  }

  /**
   * @param {string} sessionId
   * @param {unknown} action
   * @param {number} firstTurn
   * @param {number} lastTurn inclusive
   */
  async planRestore(sessionId, action, firstTurn, lastTurn) {
    const turnList = formatTurnRange(firstTurn, lastTurn);
    if (action === "undo") {
      const plan = await this.restoreService.planRangeUndo(sessionId, firstTurn, lastTurn);
      if (plan) return plan;
    } else if (action === "restore-with-summary") {
      const [{ summaryTurns }] = await this.listTurns(sessionId, "--turn", `${firstTurn}`);
      return planTurnRestore(sessionId, summaryTurns ?? turnList);
    }
    return planTurnRestore(sessionId, turnList);
  }

  /**
   * Throws `not-found` only if DSH lacks the session too, because the page then reports it as deleted.
   * @param {string} sessionId
   */
  listStates(sessionId) {
    return this.listTurns(sessionId, "--include-hidden").catch(async (error) => {
      if (error.cause !== "not-found") throw error;
      const storedSession = this.ctx
        .get("sessionPersistence")
        .stat?.(sessionId)
        .catch(() => null);
      if (this.ctx.agents.get(sessionId) || (await storedSession)) return [];
      throw error;
    });
  }

  /**
   * Adds the action `undo` to each hidden turn that cannot be restored, but whose latest hide can be
   * undone. That is the case if a summary that covers an earlier hide was hidden.
   * @param {string} sessionId
   * @param {TurnRecord[]} records
   */
  async addUndoActions(sessionId, records) {
    const unrestorableRecords = records.filter(
      ({ state, actions }) =>
        state === "hidden" && !actions.some((action) => action.startsWith("restore")),
    );
    if (unrestorableRecords.length === 0) return;
    const deletions = await this.restoreService.listRestorableDeletions(sessionId);
    const undoableTurns = new Set(deletions.flatMap(({ turns }) => turns));
    for (const { turn, actions } of unrestorableRecords) {
      if (undoableTurns.has(turn)) actions.push("undo");
    }
  }

  /**
   * @param {string} sessionId
   * @param {string[]} flags
   * @returns {Promise<TurnRecord[]>}
   */
  listTurns(sessionId, ...flags) {
    return this.commandRunner.runOnSession("dsh-turns", sessionId, flags);
  }

  /**
   * @param {string} sessionId
   * @param {TurnTarget} target
   * @returns {Promise<number>} the number of the turn that `target` identifies
   */
  async resolveTarget(sessionId, target) {
    const { turn, seq, messageId } = target;
    let record;
    if (typeof turn === "number" && Number.isSafeInteger(turn) && turn > 0) {
      return turn;
    } else if (typeof seq === "number") {
      const records = await this.listTurns(sessionId);
      record = records.find(
        ({ startSeq, endSeq }) => startSeq <= seq && seq <= (endSeq ?? Infinity),
      );
    } else if (typeof messageId === "string") {
      [record] = await this.listTurns(sessionId, `--message=${requireId(messageId, "messageId")}`);
    } else {
      throw new CommandError(
        "usage",
        `target must have a turn, a seq or a messageId, got ${formatValue(target)}`,
      );
    }
    if (!record)
      throw new CommandError("not-found", `no turn matches target ${formatValue(target)}`);
    return record.turn;
  }
}
