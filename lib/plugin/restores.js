// Selects what an undo restores, and runs dsh-restore for it.

/**
 * @typedef {object} ContextSize
 * @property {number} tokens
 * @property {number | null} window
 * @property {number | null} percent
 * @property {number | null} threshold
 * @property {boolean} overThreshold
 */
/**
 * @typedef {object} TurnReceipt a tombstone's receipt from dsh-tombstone or dsh-restore
 * @property {string} session
 * @property {number} seq
 * @property {number[]} turns
 * @property {number[]} [removed]
 * @property {number} [calls]
 * @property {number} [tokensFreed]
 * @property {ContextSize} context
 * @property {ContextSize} contextBefore
 */
/** @typedef {{ id: string, command: string, undoable: boolean }} OperationRecord */
/** @typedef {{ sessionId: string, flags: string[], records?: object[] }} RestorePlan */

/** Each operation that an undo considers costs one dry run. */
const MAX_SEARCHED_OPERATIONS = 20;

/** @type {(sessionId: string, turnList: string) => RestorePlan} */
export const planTurnRestore = (sessionId, turnList) => ({
  sessionId,
  flags: ["--turn", turnList],
});

/** @type {(sessionId: string, operation: OperationRecord) => RestorePlan} */
export const planOperationUndo = (sessionId, operation) => ({
  sessionId,
  flags: ["--stdin"],
  records: [operation],
});

/** @type {(sessionId: string, tombstones: { seq: number }[]) => RestorePlan} */
const planTombstoneUndo = (sessionId, tombstones) => ({
  sessionId,
  flags: tombstones.map(({ seq }) => `--seq=${seq}`),
});

/**
 * Returns the distinct turns of `receipts`, in ascending order.
 * @param {TurnReceipt[]} receipts
 */
export const listReceiptTurns = (receipts) =>
  [...new Set(receipts.flatMap(({ turns }) => turns))].sort((left, right) => left - right);

/**
 * Returns the size of the context after `receipts`, if they raise it over the compaction threshold.
 * @param {TurnReceipt[]} receipts
 */
export function getThresholdCrossing([receipt]) {
  return receipt?.context.overThreshold && !receipt.contextBefore.overThreshold
    ? receipt.context
    : null;
}

export class RestoreService {
  /** @param {import("./commands.js").CommandRunner} commandRunner */
  constructor(commandRunner) {
    this.commandRunner = commandRunner;
  }

  /**
   * Returns the turn receipts of the plan's session.
   * @param {RestorePlan} plan
   * @param {string[]} extraFlags
   */
  async runPlan({ sessionId, flags, records }, ...extraFlags) {
    /** @type {TurnReceipt[]} */
    const receipts = await this.commandRunner.runOnSession(
      "dsh-restore",
      sessionId,
      [...extraFlags, ...flags],
      [],
      records,
    );
    return receipts.filter(({ session, turns }) => session === sessionId && turns);
  }

  /** @param {RestorePlan} plan */
  async findThresholdCrossing(plan) {
    return getThresholdCrossing(await this.runPlan(plan, "--dry-run"));
  }

  /**
   * Returns the hides of `sessionId` that were not undone, newest first.
   * @param {string} sessionId
   */
  async listHides(sessionId) {
    /** @type {OperationRecord[]} */
    const operations = await this.commandRunner.runOnSession("dsh-restore", sessionId, ["--list"]);
    return operations.filter(({ command, undoable }) => undoable && command === "dsh-tombstone");
  }

  /**
   * Returns the latest hide whose undo would restore a turn that `matchesTurn` accepts, with the
   * receipts of a dry run of that undo.
   * @param {string} sessionId
   * @param {(turn: number) => boolean} [matchesTurn]
   */
  async findLatestHide(sessionId, matchesTurn = () => true) {
    for (const operation of (await this.listHides(sessionId)).slice(0, MAX_SEARCHED_OPERATIONS)) {
      const plan = planOperationUndo(sessionId, operation);
      const receipts = await this.runPlan(plan, "--dry-run").catch((error) => {
        // A later restore, erase or compaction has ended this operation's undo.
        if (error.cause === "refused" || error.cause === "not-found") return [];
        throw error;
      });
      if (listReceiptTurns(receipts).some(matchesTurn)) return { operation, plan, receipts };
    }
    return undefined;
  }

  /** @param {string} sessionId */
  async listRestorableDeletions(sessionId) {
    /** @type {{ seq: number, action: string, turns: number[], restorable: boolean }[]} */
    const deletions = await this.commandRunner.runOnSession("dsh-trace", sessionId, []);
    return deletions.filter(({ action, restorable }) => restorable && action !== "edit");
  }

  /**
   * Plans the undo of the latest hide in a range of turns. What that operation hid elsewhere, and
   * what earlier ones hid, stays hidden.
   * @param {string} sessionId
   * @param {number} firstTurn
   * @param {number} lastTurn inclusive
   */
  async planRangeUndo(sessionId, firstTurn, lastTurn) {
    const isInRange = (/** @type {number} */ turn) => firstTurn <= turn && turn <= lastTurn;
    const hide = await this.findLatestHide(sessionId, isInRange);
    if (hide) {
      const receipts = hide.receipts.filter(({ turns }) => turns.some(isInRange));
      const isWholeOperation = receipts.length === hide.receipts.length;
      return isWholeOperation ? hide.plan : planTombstoneUndo(sessionId, receipts);
    }
    // The operation log has no entry for a tombstone that was inherited or that another tool wrote.
    const deletions = await this.listRestorableDeletions(sessionId);
    const deletion = deletions.findLast(({ turns }) => turns.some(isInRange));
    return deletion && planTombstoneUndo(sessionId, [deletion]);
  }
}
