// Previews, runs and undoes `dsh-tombstone --target`, for the page's context panel.

import { CommandError, formatValue, requireId } from "./commands.js";
import { getThresholdCrossing, listReceiptTurns, planOperationUndo } from "./restores.js";

/** @typedef {import("./restores.js").TurnReceipt} TurnReceipt */
/** @typedef {{ seq: number, turn: number, tokens: number, tools: string[], preview: string }} StepRecord */

/** @param {unknown} percent */
function formatTargetFlag(percent) {
  if (typeof percent === "number" && Number.isInteger(percent) && percent >= 1 && percent <= 100) {
    return `--target=${percent}%`;
  }
  const message = `percent must be an integer from 1 to 100, got ${formatValue(percent)}`;
  throw new CommandError("usage", message);
}

/** @param {TurnReceipt[]} receipts of dsh-tombstone */
const summarizeHide = (receipts) => ({
  calls: receipts.reduce((sum, { calls = 0 }) => sum + calls, 0),
  context: receipts[0]?.context ?? null,
});

export class ContextService {
  /**
   * @param {import("./commands.js").CommandRunner} commandRunner
   * @param {import("./restores.js").RestoreService} restoreService
   */
  constructor(commandRunner, restoreService) {
    this.commandRunner = commandRunner;
    this.restoreService = restoreService;
  }

  /** @param {Record<string, unknown>} request */
  async handleRequest(request) {
    const sessionId = requireId(request.sessionId, "sessionId");
    switch (request.action) {
      case "status":
        return this.readStatus(sessionId);
      case "preview":
        return this.previewHide(sessionId, formatTargetFlag(request.percent));
      case "free":
        return summarizeHide(await this.runHide(sessionId, formatTargetFlag(request.percent)));
      case "undo":
        return this.undoHide(sessionId, requireId(request.operationId, "operationId"));
      default:
        throw new CommandError(
          "usage",
          `action must be status, preview, free or undo, got ${formatValue(request.action)}`,
        );
    }
  }

  /**
   * Returns the size of the context, and the effect of undoing the latest hide.
   * @param {string} sessionId
   */
  async readStatus(sessionId) {
    const [records, hide] = await Promise.all([
      this.commandRunner.runOnSession("dsh-turns", sessionId, ["--context"]),
      this.restoreService.findLatestHide(sessionId),
    ]);
    const undo = hide && {
      operationId: hide.operation.id,
      turns: listReceiptTurns(hide.receipts),
      context: hide.receipts[0].context,
      crossesThreshold: Boolean(getThresholdCrossing(hide.receipts)),
    };
    return { context: records.at(-1), undo: undo ?? null };
  }

  /**
   * @param {string} sessionId
   * @param {string} targetFlag
   */
  async previewHide(sessionId, targetFlag) {
    const [receipts, allSteps] = await Promise.all([
      this.runHide(sessionId, targetFlag, "--dry-run"),
      /** @type {Promise<StepRecord[]>} */ (
        this.commandRunner.runOnSession("dsh-steps", sessionId, [])
      ),
    ]);
    const hiddenSeqs = new Set(receipts.flatMap((receipt) => receipt.removed ?? []));
    const steps = allSteps
      .filter(({ seq }) => hiddenSeqs.has(seq))
      .map(({ seq, turn, tokens, tools, preview }) => ({ seq, turn, tokens, tools, preview }));
    return { ...summarizeHide(receipts), steps };
  }

  /**
   * @param {string} sessionId
   * @param {string[]} flags
   * @returns {Promise<TurnReceipt[]>}
   */
  runHide(sessionId, ...flags) {
    return this.commandRunner.runOnSession("dsh-tombstone", sessionId, flags);
  }

  /**
   * @param {string} sessionId
   * @param {string} operationId
   */
  async undoHide(sessionId, operationId) {
    const hides = await this.restoreService.listHides(sessionId);
    const operation = hides.find(({ id }) => id === operationId);
    if (!operation) {
      const message = `operationId ${formatValue(operationId)} is no undoable hide of this session`;
      throw new CommandError("not-found", message);
    }
    const receipts = await this.restoreService.runPlan(planOperationUndo(sessionId, operation));
    return { turns: listReceiptTurns(receipts), context: receipts[0]?.context ?? null };
  }
}
