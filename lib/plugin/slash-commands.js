// The slash commands /hide and /unhide, for clients that lack the page's controls.
// DSH writes their results to the log, so a result never contains text of the conversation.

import { CommandError, formatValue } from "./commands.js";
import { listReceiptTurns, planTurnRestore } from "./restores.js";

/** @typedef {import("./restores.js").TurnReceipt} TurnReceipt */

/**
 * Returns `input` as a value for `--turn`, or "" if it is blank.
 * @param {string} input
 */
function parseTurnList(input) {
  const turnList = input
    .trim()
    .replace(/\s*-\s*/g, "-")
    .replace(/[\s,，]+/g, ",");
  if (/^(\d[\d,-]*)?$/.test(turnList)) return turnList;
  const message = `TURNS must be a list such as 3 or 2-4,7, got ${formatValue(input.trim())}`;
  throw new CommandError("usage", message);
}

/**
 * @param {string} verb
 * @param {TurnReceipt[]} receipts at least one
 */
function formatResult(verb, receipts) {
  const turns = listReceiptTurns(receipts);
  const turnSet = new Set(turns);
  const rangeEnds = turns.filter((turn) => !turnSet.has(turn + 1));
  const ranges = turns
    .filter((turn) => !turnSet.has(turn - 1))
    .map((turn, index) => (turn === rangeEnds[index] ? turn : `${turn}-${rangeEnds[index]}`));
  const [{ contextBefore, context }] = receipts;
  const percents = context.window ? ` (${contextBefore.percent}% → ${context.percent}%)` : "";
  const sizes = `${contextBefore.tokens} → ${context.tokens} tokens${percents}`;
  return `${verb} ${turns.length === 1 ? "turn" : "turns"} ${ranges.join(", ")}. Context: ${sizes}.`;
}

/**
 * @param {import("./dsh.js").Context} ctx
 * @param {import("./turns.js").TurnService} turnService
 * @param {import("./restores.js").RestoreService} restoreService
 */
export function registerSlashCommands(ctx, turnService, restoreService) {
  /** @type {(sessionId: string, input: string) => Promise<string>} */
  const runHide = async (sessionId, input) => {
    const findLastTurn = async () =>
      (await turnService.listTurns(sessionId)).findLast(
        ({ state }) => state !== "hidden" && state !== "empty",
      )?.turn;
    const turnList = parseTurnList(input) || (await findLastTurn());
    if (!turnList) throw new CommandError("not-found", "This session has no turn to hide.");
    const receipts = await turnService.hideTurns(sessionId, `${turnList}`);
    if (receipts.length === 0) return "Already hidden; nothing changed.";
    return `${formatResult("Hid", receipts)} /unhide undoes this.`;
  };

  /** @type {(sessionId: string, input: string) => Promise<string>} */
  const runUnhide = async (sessionId, input) => {
    const turnInput = input.replace(/(^|\s)(--)?force\s*$/, "");
    const turnList = parseTurnList(turnInput);
    const plan = turnList
      ? planTurnRestore(sessionId, turnList)
      : ((await restoreService.findLatestHide(sessionId))?.plan ??
        (await restoreService.planRangeUndo(sessionId, 1, Infinity)));
    if (!plan) throw new CommandError("not-found", "This session has no hide to undo.");
    const crossing = turnInput === input && (await restoreService.findThresholdCrossing(plan));
    if (crossing) {
      throw new CommandError(
        "refused",
        `Nothing changed: the context would reach ${crossing.percent}%, and DSH would compact ` +
          `it at the next prompt. To proceed, run /unhide ${turnList && `${turnList} `}force`,
      );
    }
    const receipts = await restoreService.runPlan(plan);
    return receipts.length ? formatResult("Restored", receipts) : "Not hidden; nothing changed.";
  };

  /** @type {(name: string, hint: string, description: string, run: typeof runHide) => void} */
  const registerCommand = (name, hint, description, run) =>
    ctx.effect(() =>
      ctx.commands.register({
        name,
        description,
        input: { hint },
        handler: ({ agent, rawInput }) =>
          run(agent.id, rawInput).then(
            (text) => ({ kind: "success", text }),
            (error) => ({ kind: "error", text: error.message }),
          ),
      }),
    );
  registerCommand("hide", "[TURNS]", "Hide turns from the model (default: the last)", runHide);
  registerCommand("unhide", "[TURNS] [force]", "Undo the last hide, or restore turns", runUnhide);
}
