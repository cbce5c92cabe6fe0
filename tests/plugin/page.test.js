// The turn and subagent controls, operated by mouse and keyboard without a page reload.

import assert from "node:assert/strict";
import fs from "node:fs";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import {
  getAnswer,
  getButton,
  getComposer,
  getEnabledButton,
  hideTurn,
  readFocusedLabel,
  readMeterPercent,
} from "./controls.js";
import { Dsh, formatSubagentStep, formatToolStep, waitUntil } from "./harness.js";

let dsh;
before(async () => (dsh = await Dsh.startWithPlugin()));
after(() => dsh.close());

/** Submits `prompt` in the composer. Returns the `words` that occur in the model request. */
async function submitPromptAndMatchWords(page, sessionId, prompt, words) {
  await getComposer(page).fill(`PROMPT ${prompt}`);
  await getComposer(page).press("Enter");
  await dsh.waitForAnswer(sessionId, prompt);
  await getAnswer(page, prompt).waitFor();
  const request = JSON.stringify(await dsh.readLastRequest());
  return words.filter((word) => request.includes(word));
}

test("turns can be hidden and restored from both the page and the command line", async () => {
  const sessionId = await dsh.createSession("hiding");
  const words = ["alpha", "bravo", "charlie"];
  for (const word of words)
    await dsh.sendPrompt(sessionId, `${word} ${"filler ".repeat(12_000)}`.trim());
  const page = await dsh.openSessionPage("hiding");
  const initialPercent = await waitUntil(
    async () => (assert.ok((await readMeterPercent(page)) > 4), readMeterPercent(page)),
  );
  await getComposer(page).fill("my draft");

  await hideTurn(page, 2);
  await page.getByText("Turn 2 is hidden from the model").waitFor();
  await getAnswer(page, "bravo").waitFor({ state: "hidden" });
  await waitUntil(async () => assert.ok((await readMeterPercent(page)) < initialPercent));
  const reducedPercent = await readMeterPercent(page);

  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "1");
  await getAnswer(page, "alpha").waitFor({ state: "hidden" });
  await waitUntil(async () => assert.ok((await readMeterPercent(page)) < reducedPercent));

  // Adjacent hidden turns share one footer. The page must update although a rewrite adds no event.
  await page.getByText("Turns 1–2 are hidden from the model").waitFor();
  assert.equal(await getButton(page, "Undo").count(), 1);
  dsh.runCommand("dsh-restore", sessionId, "--turn", "2");
  await getAnswer(page, "bravo").waitFor();
  dsh.runCommand("dsh-restore", sessionId, "--turn", "1");
  await getAnswer(page, "alpha").waitFor();
  await waitUntil(async () => assert.equal(await readMeterPercent(page), initialPercent));
  assert.equal(await getComposer(page).innerText(), "my draft");

  await hideTurn(page, 2);
  await page.getByText("Turn 2 is hidden from the model").waitFor();
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "1");
  assert.deepEqual(await submitPromptAndMatchWords(page, sessionId, "next", words), ["charlie"]);
  for (const word of ["alpha", "bravo"]) {
    await getEnabledButton(page, "Undo").click();
    await getAnswer(page, word).waitFor();
  }
  assert.deepEqual(await submitPromptAndMatchWords(page, sessionId, "again", words), words);
  await page.close();
});

test("turn controls work by keyboard, stay open under the focus and report a running turn", async () => {
  const sessionId = await dsh.createSession("keys");
  for (const word of ["alpha", "bravo", "charlie"]) await dsh.sendPrompt(sessionId, word);
  const page = await dsh.openSessionPage("keys");
  await getButton(page, "Hide turn 1 from the model").press("Enter");
  await getButton(page, "From here on").waitFor();
  await page.keyboard.press("Tab");
  await sleep(4500);
  assert.ok(await getButton(page, "From here on").isVisible());
  await page.keyboard.press("Escape");
  await getButton(page, "From here on").waitFor({ state: "detached" });
  assert.equal(await readFocusedLabel(page), "Hide turn 1 from the model");

  await getButton(page, "Hide turn 2 from the model").focus();
  for (const key of ["Enter", "Tab", "Tab", "Enter"]) await page.keyboard.press(key);
  await page.locator("button:focus[aria-disabled=false]", { hasText: "Hide 2 turns?" }).waitFor();
  await page.keyboard.press("Enter");
  await page.getByText("Turns 2–3 are hidden").waitFor();
  assert.deepEqual(dsh.readTurnStates(sessionId), ["visible", "hidden", "hidden"]);
  await page.locator("button:focus[aria-disabled=false]", { hasText: "Undo" }).waitFor();
  await page.keyboard.press("Enter");
  await getAnswer(page, "bravo").waitFor();
  assert.deepEqual(dsh.readTurnStates(sessionId), ["visible", "visible", "visible"]);
  await waitUntil(async () =>
    assert.equal(await readFocusedLabel(page), "Hide turn 3 from the model"),
  );

  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "3");
  await dsh.enqueuePrompt(sessionId, "stuck\n!hang");
  await page.getByText("PROMPT stuck").waitFor();
  await getButton(page, "Undo").click();
  await page.getByText("Wait for the running turn").waitFor();
  await dsh.callRpc("session/cancel", { sessionId });
  await page.getByRole("alert").getByText("Nothing was changed").waitFor();
  await getButton(page, "Try again").click();
  await getAnswer(page, "charlie").waitFor();
  assert.equal(await page.getByText("Nothing was changed").count(), 0);
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "3");
  await page.close();
});

test("Clean all stops a running subagent and empties the dropdown, and labels are escaped", async () => {
  const sessionId = await dsh.createSession("cleaning");
  const label = '<img src=x onerror="window.hit=1"> $(touch hit); `id`';
  await dsh.sendPrompt(
    sessionId,
    `start\n${formatSubagentStep(label)}\n${formatSubagentStep("second")}\n${formatSubagentStep("third")}`,
  );
  await dsh.waitUntilIdle(sessionId);
  const page = await dsh.openSessionPage("cleaning");
  await getComposer(page).fill("my draft");
  await getButton(page, "Clean up subagents").click();
  for (const [childLabel, remainingLabel] of [
    [label, "2 subagents"],
    ["second", "1 subagent"],
  ]) {
    await getButton(page, `Delete ${childLabel}`).click();
    await getButton(page, "Delete").click();
    await getButton(page, remainingLabel).waitFor();
  }
  await page.keyboard.press("Escape");
  assert.equal(await page.evaluate(() => window.hit), undefined);
  assert.deepEqual(
    [fs.readdirSync(dsh.projectDirectory), dsh.readChildLabels(sessionId)],
    [[], ["third"]],
  );

  await dsh.sendPrompt(sessionId, `more\n${formatSubagentStep("slow", "wait\n!hang")}`);
  await dsh.waitUntilIdle(sessionId, 1);
  await getButton(page, "Clean up subagents").click();
  await page
    .getByRole("dialog")
    .getByText(/Running/)
    .waitFor();
  await getButton(page, "Clean all").click();
  await getButton(page, "Delete all 2?").click();
  await page.getByText("No subagents").waitFor();
  await page.getByRole("button", { name: /^\d+ subagent/ }).waitFor({ state: "detached" });
  await page.keyboard.press("Escape");
  await dsh.waitUntilIdle(sessionId);
  assert.deepEqual(dsh.readChildLabels(sessionId), []);
  assert.equal(await getComposer(page).innerText(), "my draft");
  assert.deepEqual(await submitPromptAndMatchWords(page, sessionId, "after", ["PROMPT start"]), [
    "PROMPT start",
  ]);
  await page.close();
});

test("subagent deletion requires confirmation, updates every tab and can be undone", async () => {
  const sessionId = await dsh.createSession("trashing");
  await dsh.sendPrompt(
    sessionId,
    `start\n${formatSubagentStep("upper")}\n${formatSubagentStep("other")}\n${formatSubagentStep("last")}`,
  );
  await dsh.waitUntilIdle(sessionId);
  const [page, otherPage] = [
    await dsh.openSessionPage("trashing"),
    await dsh.openSessionPage("trashing"),
  ];
  await getButton(page, "Clean up subagents").click();
  await getButton(page, "Delete upper").dblclick();
  await getButton(page, "Delete").waitFor();
  assert.equal(dsh.readChildLabels(sessionId).length, 3);
  await getButton(page, "Delete").click();
  assert.equal(await readFocusedLabel(page), "Delete other");
  await page.keyboard.press("ArrowDown");
  assert.equal(await readFocusedLabel(page), "Delete last");
  await getButton(otherPage, "2 subagents").waitFor();

  await getButton(page, "Undo").click();
  await getButton(otherPage, "3 subagents").waitFor();
  dsh.runCommand("dsh-rm-subagent", sessionId, "--all-children");
  await getButton(page, "Trash (3)").click();
  await getButton(page, "Restore other").click();
  await getButton(otherPage, "1 subagent").waitFor();
  await page.getByRole("dialog").getByRole("button").last().press("Tab");
  await page.getByRole("dialog").waitFor({ state: "detached" });
  await Promise.all([page.close(), otherPage.close()]);
});

test("tool calls can be hidden without their turn, and a failed refresh is retried", async () => {
  const sessionId = await dsh.createSession("working");
  await dsh.sendPrompt(
    sessionId,
    `count\n${formatToolStep("bash", { command: "seq 100000 100999", description: "count" })}`,
  );
  const page = await dsh.openSessionPage("working");
  await page.getByText(/^Turn 1 · [\d.]+K tokens$/).waitFor();
  await getButton(page, "Hide turn 1 from the model").click();
  await page.getByRole("button", { name: "Only its tool calls" }).click();
  await page.getByText("Tool calls hidden: 1").waitFor();
  assert.deepEqual(
    await submitPromptAndMatchWords(page, sessionId, "next", ["PROMPT count", "100500"]),
    ["PROMPT count"],
  );

  await page.route("**/dsh-turn-eraser", (route) => route.abort());
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "2");
  await page.getByText("trying again").first().waitFor();
  assert.equal(await page.getByText("trying again").count(), 1);
  await page.unroute("**/dsh-turn-eraser");
  await page.getByText("Turn 2 is hidden").waitFor();
  dsh.runCommand("dsh-erase", sessionId, "--turn", "2", "--yes");
  await page.getByText("so there is no undo").waitFor();
  assert.equal(await getButton(page, "Undo").count(), 1);
  await page.close();
});

test("after a restart, hidden turns are collapsed and labelled in DSH's locale", async () => {
  await dsh.restartAndValidate();
  const page = await dsh.openSessionPage("keys", { locale: "zh-CN" });
  await page.getByText("第 3 轮已对模型隐藏").waitFor();
  await getAnswer(page, "charlie").waitFor({ state: "hidden" });
  await getButton(page, "撤销").click();
  await getAnswer(page, "charlie").waitFor();
});
