// Rewriting an open session preserves its runtime state and keeps memory consistent with the log.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { after, before, test } from "node:test";

import { BIN_DIRECTORY, Dsh, formatSubagentStep, formatToolStep, waitUntil } from "./harness.js";

let dsh;
before(async () => (dsh = await Dsh.startWithPlugin()));
after(() => dsh.close());

let probeCount = 0;
/** Sends a unique prompt and returns the messages of the resulting model request as JSON. */
async function captureNextRequest(sessionId) {
  const prompt = `probe-${(probeCount += 1)}.`;
  await dsh.sendPrompt(sessionId, prompt);
  return JSON.stringify(await dsh.readLastRequest());
}
const extractMarkers = (request) => request.match(/word-\d+|turns? [\d, -]+/gi) ?? [];

test("undo and subagent deletion preserve background jobs, subagents and file edit state", async () => {
  const sessionId = await dsh.createSession("working");
  const [notesPath, heartbeatPath] = ["notes.txt", "heartbeat"].map((fileName) =>
    path.join(dsh.projectDirectory, fileName),
  );
  const command = `while sleep 0.1; do echo >> ${heartbeatPath}; done`;
  const steps = [
    formatToolStep("write", { file_path: notesPath, content: "old" }),
    formatToolStep("bash", { command, description: "heartbeat", run_in_background: true }),
    formatSubagentStep("done"),
    formatSubagentStep("slow", "wait\n!hang"),
  ];
  await dsh.sendPrompt(sessionId, `start\n${steps.join("\n")}`);
  await dsh.waitUntilIdle(sessionId, 1);
  await dsh.sendPrompt(sessionId, "word-1");
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "last");
  dsh.runCommand("dsh-restore", sessionId, "--turn", "last");
  dsh.runCommand("dsh-rm-subagent", sessionId, dsh.findChildId(sessionId, "done"));

  const heartbeatBytes = fs.statSync(heartbeatPath).size;
  await waitUntil(() => assert.ok(fs.statSync(heartbeatPath).size > heartbeatBytes + 2));
  assert.equal(dsh.runCommand("dsh-find-catalog", sessionId, "--running").length, 1);
  await dsh.sendPrompt(
    sessionId,
    `edit\n${formatToolStep("edit", { file_path: notesPath, old_string: "old", new_string: "new" })}`,
  );
  assert.equal(fs.readFileSync(notesPath, "utf8"), "new");
});

test("a fork inherits the hidden turns of its parent", async () => {
  const sessionId = await dsh.createSession("origin");
  for (let turn = 1; turn <= 4; turn++) await dsh.sendPrompt(sessionId, `word-${turn}`);
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "2");
  const [{ endSeq }] = dsh.runCommand("dsh-turns", sessionId, "--turn", "3");
  const { sessionId: forkId } = await dsh.callRpc("session/fork", { sessionId, atSeq: endSeq });
  assert.deepEqual(
    [...new Set((await captureNextRequest(forkId)).match(/word-\d/g))],
    ["word-1", "word-3"],
  );

  await dsh.sendPrompt(
    sessionId,
    `fork\n${formatToolStep("subagent_fork", { description: "forked", prompt: "PROMPT go" })}`,
  );
  await dsh.waitUntilIdle(sessionId);
  assert.equal(dsh.readTurnStates(dsh.findChildId(sessionId, "forked"))[1], "hidden");
});

test("an erased secret is removed from the next request and the cache", async () => {
  const [sessionId, secret] = [await dsh.createSession("leaking"), "sk-0123456789abcdef\u2028x"];
  await dsh.sendPrompt(sessionId, `leak\n${secret}`);
  const secretsPath = path.join(dsh.scratchDirectory, "secrets");
  fs.writeFileSync(secretsPath, secret);
  dsh.runCommand("dsh-erase", "--secrets", secretsPath, "--yes");
  assert.doesNotMatch(await captureNextRequest(sessionId), /0123456789abcdef/);
  assert.deepEqual(dsh.runCommand("dsh-erase", "--secrets", secretsPath, "--dry-run"), []);
});

test("in-memory state matches the log after concurrent edits, some of them killed", async () => {
  const sessionId = await dsh.createSession("concurrent");
  await dsh.sendPrompt(
    sessionId,
    `start\n${formatSubagentStep("one")}\n${formatSubagentStep("two")}`,
  );
  await dsh.waitUntilIdle(sessionId);
  const childIds = ["one", "two"].map((label) => dsh.findChildId(sessionId, label));
  let seed = 11;
  const getRandomBelow = (limit) => (seed = (seed * 48_271) % 2_147_483_647) % limit;
  const runRandomEdit = (lastTurn) => {
    const firstTurn = 1 + getRandomBelow(lastTurn);
    const turnArgs = [
      "--turn",
      `${firstTurn}-${Math.min(lastTurn, firstTurn + getRandomBelow(3))}`,
    ];
    const [command, ...args] = [
      ["dsh-tombstone", ...turnArgs],
      ["dsh-tombstone", ...turnArgs],
      ["dsh-restore", ...turnArgs],
      ["dsh-restore", ...turnArgs],
      ["dsh-rm-subagent", childIds[getRandomBelow(2)]],
      ["dsh-restore", "--child", childIds[getRandomBelow(2)]],
    ][getRandomBelow(6)];
    const options = {
      env: dsh.env,
      timeout: getRandomBelow(3) ? 0 : 5 + getRandomBelow(60),
      killSignal: "SIGKILL",
    };
    return new Promise((resolve) =>
      execFile(
        path.join(BIN_DIRECTORY, command),
        [sessionId, "--wait=20", ...args],
        options,
        (error) => resolve(error?.killed ? null : error),
      ),
    );
  };
  for (let round = 1; round <= Number(process.env.DSH_TEST_ROUNDS ?? 25); round++) {
    await dsh.sendPrompt(sessionId, `word-${round} and more`);
    const lastTurn = dsh.readTurnStates(sessionId).length;
    assert.deepEqual(
      await Promise.all([
        runRandomEdit(lastTurn),
        runRandomEdit(lastTurn),
        runRandomEdit(lastTurn),
      ]),
      [null, null, null],
    );
  }
  const expectedMarkers = extractMarkers(await captureNextRequest(sessionId));
  const readCatalog = async () =>
    (await dsh.callRpc("session/projections", { sessionId })).values.subagentCatalog;
  const expectedCatalog = await readCatalog();
  assert.ok(expectedMarkers.length > 5);
  await dsh.restartAndValidate();
  assert.deepEqual(extractMarkers(await captureNextRequest(sessionId)), expectedMarkers);
  assert.deepEqual(await readCatalog(), expectedCatalog);
});
