// The context panel, the meter and the slash commands, with a small context window.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import {
  getAnswer,
  getButton,
  getComposer,
  getEnabledButton,
  isUncovered,
  readMeterPercent,
} from "./controls.js";
import { buildNumberedPrompts, Dsh, formatToolStep, waitUntil } from "./harness.js";

/** The smallest window at which DSH's fixed headroom leaves its threshold at 80%. */
const CONTEXT_WINDOW = 340_000;
const MODEL_ROW = {
  id: "llm-deepseek",
  config: { maxTokens: 2000, models: [{ id: "deepseek-flash", contextWindow: CONTEXT_WINDOW }] },
};

let dsh, sessionId;
before(async () => {
  dsh = await Dsh.startWithPlugin(undefined, {}, null, [MODEL_ROW]);
  // Five turns of five calls, with 3% of the window in each result.
  const formatCall = (digit) =>
    formatToolStep("bash", { command: `printf %040000d ${digit}`, description: "print" });
  const prompts = buildNumberedPrompts(5).map((prompt, turnIndex) =>
    [prompt, ...[1, 2, 3, 4, 5].map((index) => formatCall(turnIndex * 5 + index))].join("\n"),
  );
  // DSH compacts before a step, so only the last prompt can exceed the threshold.
  prompts.push("short", `long\n${"filler ".repeat(31_000)}`);
  sessionId = await dsh.createSessionWithPrompts("full", prompts);
});
after(() => dsh.close());

const readContext = () => dsh.runCommand("dsh-turns", sessionId, "--context").at(-1);
const readSurface = () => dsh.runCommand("dsh-cat-log", sessionId, "--surface");

/** Waits until the meter shows the figure of dsh-turns, and returns it. */
async function waitForMeter(page) {
  const { percent } = readContext();
  await waitUntil(async () => assert.equal(await readMeterPercent(page), percent));
  return percent;
}

test("the panel frees the context from 90% to 40%, and one click undoes that", async () => {
  const page = await dsh.openSessionPage("full");
  const [initialPercent, initialSurface] = [await waitForMeter(page), readSurface()];
  assert.ok(initialPercent >= 90, `${initialPercent}%`);
  await page.setViewportSize({ width: 320, height: 560 });
  await getButton(page, "Free context").click();
  const panel = page.getByRole("dialog");
  const freeButton = panel.getByRole("button", { name: /^Hide \d+ tool calls/, disabled: false });
  await panel.getByRole("slider").fill("70");
  await panel.getByText(/→ (6[7-9]|70)%/).waitFor();
  await panel.getByRole("slider").fill("40");
  await panel.getByText(/→ (3[7-9]|40)%/).waitFor();
  const previewCount = await panel.getByRole("listitem").filter({ hasText: "bash" }).count();
  assert.equal(await freeButton.innerText(), `Hide ${previewCount} tool calls`);
  assert.ok(await isUncovered(freeButton));
  assert.deepEqual(readSurface(), initialSurface);

  await freeButton.click();
  await panel.getByText(`Undo returns to ${initialPercent}%`).waitFor();
  const freedPercent = await waitForMeter(page);
  assert.ok(freedPercent <= 40 && freedPercent >= 37, `${freedPercent}%`);
  const turns = dsh.runCommand("dsh-turns", sessionId);
  assert.equal(
    turns.reduce((sum, turn) => sum + turn.hiddenCalls, 0),
    previewCount,
  );

  await dsh.sendPrompt(sessionId, "next");
  const request = JSON.stringify(await dsh.readLastRequest());
  assert.equal(request.match(/0{30000,}/g).length, 25 - previewCount);
  assert.ok(Math.abs((await waitForMeter(page)) - freedPercent) <= 1);
  assert.ok(Math.abs((request.length / 4 / CONTEXT_WINDOW) * 100 - freedPercent) <= 2);

  await panel.getByText("so DSH will compact it at the next prompt").waitFor();
  await getEnabledButton(panel, "Undo").click();
  await getButton(panel, "Undo").waitFor({ state: "detached" });
  assert.ok(Math.abs((await waitForMeter(page)) - initialPercent) <= 1);
  const listMessages = (surface) =>
    surface.slice(1, initialSurface.length).map(({ data }) => data.message ?? data);
  assert.deepEqual(listMessages(readSurface()), listMessages(initialSurface));
  await page.close();
});

test("the meter is right after each undo, and an undo over the threshold asks first", async () => {
  const initialPercent = readContext().percent;
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "2-5");
  await dsh.sendPrompt(sessionId, "later");
  const page = await dsh.openSessionPage("full", { viewport: { width: 1400, height: 720 } });
  let previousPercent = await waitForMeter(page);
  // Restoring turn 5 narrows the tombstone, and restoring turn 3 splits it. Each turn has 15%.
  for (const turn of ["5", "3", "2"]) {
    dsh.runCommand("dsh-restore", sessionId, "--turn", turn);
    const percent = await waitForMeter(page);
    assert.ok(Math.abs(percent - previousPercent - 15) <= 1, `${previousPercent}% to ${percent}%`);
    previousPercent = percent;
  }
  await page.getByRole("button", { name: /ump to turn 4$/ }).click();
  await getButton(page, "Undo").click();
  await page
    .getByRole("alert")
    .getByText(/raises the context to 9\d%/)
    .waitFor();
  assert.equal(dsh.readTurnStates(sessionId)[3], "hidden");
  await getButton(page, "Restore anyway").click();
  await getAnswer(page, "word-4.").waitFor();
  assert.ok(Math.abs((await waitForMeter(page)) - initialPercent) <= 1);
  await page.close();
});

test("/unhide over the threshold requires force", async () => {
  await dsh.runSlashCommand(sessionId, "/hide 1-2");
  const { kind, text } = await dsh.runSlashCommand(sessionId, "/unhide");
  assert.match(`${kind} ${text}`, /^error Nothing changed.* 9\d%.*run \/unhide force$/);
  assert.equal(dsh.readTurnStates(sessionId)[0], "hidden");
  await dsh.runSlashCommand(sessionId, "/unhide force");
  assert.equal(dsh.readTurnStates(sessionId)[0], "visible");
});

test("/hide and /unhide take a list of turns, and default to the last turn and hide", async () => {
  const slashId = await dsh.createSessionWithPrompts("slash", buildNumberedPrompts(5));
  const page = await dsh.openSessionPage("slash");
  await getAnswer(page, "word-5.").waitFor();
  await getComposer(page).fill("/hide ");
  await getComposer(page).press("Enter");
  await page.getByText("Turn 5 is hidden").waitFor();
  await page.getByText("Hid turn 5. Context:").waitFor();
  await page.close();
  for (const [line, expectedReply, expectedTurns] of [
    [
      "/hide 1 - 2, 4",
      /^success Hid turns 1-2, 4\. Context: \d+ → \d+ tokens \(\d+% → \d+%\)/,
      [1, 2, 4, 5],
    ],
    ["/hide 4", /^success Already hidden/, [1, 2, 4, 5]],
    ["/hide --all", /^error TURNS must be a list/, [1, 2, 4, 5]],
    ["/hide 9", /^error .*turn 9/, [1, 2, 4, 5]],
    ["/unhide", /^success Restored turns 1-2, 4\./, [5]],
    ["/hide", /^success Hid turn 4\./, [4, 5]],
    ["/unhide 5", /^success Restored turn 5\./, [4]],
    ["/unhide", /^success Restored turn 4\./, []],
    ["/unhide", /^error This session has no hide to undo/, []],
  ]) {
    const { kind, text } = await dsh.runSlashCommand(slashId, line);
    assert.match(`${kind} ${text}`, expectedReply);
    const { value } = await dsh.fetchJson("/dsh-turn-eraser", {
      action: "hidden",
      sessionId: slashId,
    });
    assert.deepEqual(value.turns, expectedTurns, line);
  }
});

test("the context route rejects an invalid action, percent or operation", async () => {
  for (const [request, expectedStatus] of [
    [{ action: "other" }, 400],
    [{ action: "free" }, 400],
    [{ action: "free", percent: "40%" }, 400],
    [{ action: "free", percent: 1 }, 409],
    [{ action: "undo", operationId: "absent" }, 409],
  ]) {
    const { status } = await dsh.fetchJson("/dsh-plumbing/context", { ...request, sessionId });
    assert.equal(status, expectedStatus, JSON.stringify(request));
  }
  await dsh.restartAndValidate();
});
