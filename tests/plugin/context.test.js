// The context meter, the compaction trigger and running subagents follow each hide and undo.

import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { after, before, test } from "node:test";

import { Dsh, formatToolStep, waitUntil } from "./harness.js";

/** DSH's default headroom exceeds the first window, so it compacts only in the second, at 33,464. */
const MODELS = [
  { id: "deepseek-flash", contextWindow: 20_000, maxTokens: 1000 },
  { id: "compacting", contextWindow: 100_000, maxTokens: 1000 },
];

let dsh;
before(async () => {
  dsh = await Dsh.startWithPlugin(undefined, {}, (dsh) => {
    dsh.runCommand("dsh-setup", "plugin", "--profile", "web");
    dsh.patchRows.push({ id: "llm-deepseek", config: { models: MODELS } });
  });
});
after(() => dsh.close());

const formatShellStep = (command) => formatToolStep("bash", { command, description: "run" });
const formatOutputStep = (label, tokens) =>
  formatShellStep(`printf ${label}%0${tokens * 4}d 0 | fold -w 400`);
const readContext = (sessionId) => dsh.runCommand("dsh-turns", sessionId, "--context").at(-1);

async function createSession(title, model) {
  const sessionId = await dsh.createSession(title);
  await dsh.callRpc("session/selectModel", { sessionId, provider: "deepseek-official", model });
  return sessionId;
}

async function readMeter(sessionId) {
  const { values } = await dsh.callRpc("session/projections", { sessionId });
  return values.contextPressure.projectedTokens;
}

/** Sends `prompt`. Asserts that the meter predicted the provider's count, and returns the request. */
async function sendMeteredPrompt(sessionId, prompt) {
  const predictedTokens = await readMeter(sessionId);
  await dsh.sendPrompt(sessionId, prompt);
  const [{ usage }] = dsh.runCommand("dsh-turns", sessionId, "--turn", "last");
  const errorTokens = Math.abs(usage.inputTokens - predictedTokens);
  assert.ok(errorTokens < 400, `predicted ${predictedTokens}, reported ${usage.inputTokens}`);
  return dsh.readLastRequest();
}

test("a session goes from 90% to 40%, and one undo restores the request and the meter", async () => {
  const sessionId = await createSession("full", "deepseek-flash");
  const steps = [4600, 4400, 4200, 4000].map((tokens) => formatOutputStep(`x${tokens}`, tokens));
  await dsh.sendPrompt(sessionId, `work\n${steps.join("\n")}`);
  await dsh.sendPrompt(sessionId, "second");
  const fullRequest = await sendMeteredPrompt(sessionId, "third");

  const [{ contextBefore, context }] = dsh.runCommand("dsh-tombstone", sessionId, "--target=40%");
  assert.ok(contextBefore.percent >= 90 && context.percent <= 40, JSON.stringify(contextBefore));
  assert.equal(await readMeter(sessionId), context.tokens);
  const blocks = (await sendMeteredPrompt(sessionId, "fourth")).flatMap(({ content }) => content);
  const listIds = (key) => blocks.flatMap((block) => block[key] ?? []);
  assert.equal(listIds("id").length, 1);
  assert.deepEqual(listIds("tool_use_id"), listIds("id"));

  const undoReceipt = dsh.runCommand("dsh-restore", "--last", sessionId).at(-1);
  assert.ok(undoReceipt.context.percent >= 90);
  assert.equal(await readMeter(sessionId), undoReceipt.context.tokens);
  const restoredRequest = await sendMeteredPrompt(sessionId, "fifth");
  assert.deepEqual(restoredRequest.slice(0, fullRequest.length), fullRequest);
});

test("an undo predicts whether the next prompt compacts", async () => {
  const sessionId = await createSession("compacting", "compacting");
  const hasCompacted = () =>
    dsh
      .runCommand("dsh-cat-log", sessionId, "--surface")
      .some(({ type, surfaceOp }) => type === "tool/result" && surfaceOp !== "append");
  await dsh.sendPrompt(
    sessionId,
    `first\n${formatOutputStep("a", 7000)}\n${formatOutputStep("b", 7000)}`,
  );
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "1", "--work");
  await dsh.sendPrompt(
    sessionId,
    `second\n${formatOutputStep("c", 7000)}\n${formatOutputStep("d", 7000)}`,
  );
  const { stderr } = dsh.spawnCommand("dsh-restore", sessionId, "--turn", "1");
  assert.match(stderr, /compaction threshold of 33464 tokens/);

  dsh.runCommand("dsh-restore", "--last", sessionId);
  assert.equal(readContext(sessionId).overThreshold, false);
  await dsh.sendPrompt(sessionId, "third");
  assert.equal(hasCompacted(), false);
  dsh.runCommand("dsh-restore", sessionId, "--turn", "1");
  assert.equal(readContext(sessionId).overThreshold, true);
  await dsh.sendPrompt(sessionId, "fourth");
  assert.equal(hasCompacted(), true);
});

test("a running subagent follows a hide and its undo from its next step", async () => {
  const sessionId = await createSession("delegating", "compacting");
  const getFilePath = (name) => path.join(dsh.projectDirectory, name);
  const steps = [1, 2, 3].map((index) =>
    formatShellStep(`touch started-${index}; until [ -e resume-${index} ]; do sleep 0.1; done`),
  );
  const waitForStep = (index) =>
    waitUntil(() => assert.ok(fs.existsSync(getFilePath(`started-${index}`))));
  /** Ends step `index`, and returns the request that follows it. */
  const finishStep = async (index) => {
    fs.writeFileSync(getFilePath(`resume-${index}`), "");
    await waitForStep(index + 1);
    return JSON.stringify(await dsh.readLastRequest());
  };
  await dsh.sendPrompt(sessionId, "kept");
  await dsh.sendPrompt(sessionId, "canary");
  const input = { description: "forked", prompt: `PROMPT go\n${steps.join("\n")}` };
  await dsh.sendPrompt(sessionId, `fork\n${formatToolStep("subagent_fork", input)}`);
  await waitForStep(1);
  const childId = dsh.findChildId(sessionId, "forked");

  const [receipt] = dsh.runCommand("dsh-tombstone", sessionId, "--turn", "2");
  assert.deepEqual(receipt.pendingSubagents, [childId]);
  const request = await finishStep(1);
  assert.match(request, /kept.*turn 2 deleted.*PROMPT go/);
  assert.doesNotMatch(request, /canary/);
  assert.deepEqual(dsh.runCommand("dsh-restore", "--last")[0].pendingSubagents, [childId]);
  assert.match(await finishStep(2), /kept.*canary.*PROMPT go/);

  fs.writeFileSync(getFilePath("resume-3"), "");
  await dsh.waitUntilIdle(sessionId);
  assert.equal(dsh.runCommand("dsh-turns", childId).at(-1).end, "completed");
  const [idleReceipt] = dsh.runCommand("dsh-tombstone", sessionId, "--turn", "2", "--wait");
  assert.deepEqual(idleReceipt.subagents, [childId]);
  await dsh.restartAndValidate();
});
