// The edit channel: authorization, rejected requests, concurrency and client disconnects.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { after, before, test } from "node:test";
import { promisify } from "node:util";

import { connectChannel, getHostsDirectory, proveWriteAccess } from "./channel-client.js";
import { BIN_DIRECTORY, Dsh, formatSubagentStep, waitUntil } from "./harness.js";

const IDLE_REPLY = { running: false, appliesPending: true };

let dsh, sessionId;
before(async () => {
  // This home exceeds the socket path limit, to cover the fallback to a temporary directory.
  dsh = await Dsh.startWithPlugin(path.join(os.tmpdir(), `dsh ${"long-".repeat(16)}`));
  sessionId = await dsh.createSession("channel");
  for (let turn = 1; turn <= 6; turn++) await dsh.sendPrompt(sessionId, `word-${turn}`);
});
after(() => dsh.close());

test("the channel rejects edits from a client that has not proved write access", async () => {
  const { socket, sendRequest } = connectChannel(dsh);
  assert.ok((await sendRequest({ op: "open", session: sessionId, protocol: 2 })).challenge);
  for (const op of ["prove", "append", "replace"])
    assert.ok((await sendRequest({ op, events: [] })).error);
  assert.equal(dsh.readSessionRecord(sessionId).busy, true);
  socket.destroy();
});

test("append is rejected if the log has newer events than the request", async () => {
  const { socket, sendRequest } = connectChannel(dsh);
  assert.deepEqual(await proveWriteAccess(dsh, sendRequest, sessionId), IDLE_REPLY);
  const events = [{ type: "compaction/prune", seq: 3, data: {} }];
  assert.match((await sendRequest({ op: "append", events })).busy, /has new events/);
  socket.destroy();
});

test("the channel admits one editor per session and releases it on disconnect", async () => {
  const { socket, sendRequest } = connectChannel(dsh);
  assert.deepEqual(await proveWriteAccess(dsh, sendRequest, sessionId), IDLE_REPLY);
  const result = dsh.spawnCommand("dsh-tombstone", sessionId, "--turn", "1");
  assert.deepEqual([result.status, /another command/.test(result.stderr)], [75, true]);
  const invalidRequest = { op: "replace", file: "session.lock", length: 0, keep: [], changed: [] };
  assert.match((await sendRequest(invalidRequest)).error, /not a temporary copy/);
  socket.destroy();
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "1", "--wait");
  dsh.runCommand("dsh-restore", sessionId, "--turn", "1");
  assert.equal(dsh.readSessionRecord(sessionId).busy, true);
});

test("concurrent edits with --wait all succeed, and so does a dsh-write-log pipeline", async () => {
  const runAsync = (...argv) => promisify(execFile)(argv[0], argv.slice(1), { env: dsh.env });
  const runForTurns = (command, turns) =>
    turns.map((turn) =>
      runAsync(path.join(BIN_DIRECTORY, command), sessionId, "--wait", "--turn", turn),
    );
  await Promise.all(runForTurns("dsh-tombstone", ["1", "2", "3"]));
  await Promise.all([
    ...runForTurns("dsh-restore", ["1", "3"]),
    ...runForTurns("dsh-tombstone", ["4"]),
  ]);
  await runAsync(
    "sh",
    "-c",
    'dsh-cat-log "$0" | dsh-tombstone -t 6 | dsh-write-log "$0"',
    sessionId,
  );
  const hiddenFlags = dsh.readTurnStates(sessionId).map((state) => state === "hidden");
  assert.deepEqual(hiddenFlags, [false, true, false, true, false, true]);
  assert.equal(dsh.readSessionRecord(sessionId).busy, true);
});

test("a running turn blocks turn edits but not catalog edits, and its subagent keeps running", async () => {
  await dsh.sendPrompt(sessionId, `start\n${formatSubagentStep("slow", "wait\n!hang")}`);
  await dsh.waitUntilIdle(sessionId, 1);
  dsh.runCommand("dsh-restore", sessionId, "--turn", "2");
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "5");

  await dsh.enqueuePrompt(sessionId, "stuck\n!hang");
  await waitUntil(() =>
    assert.equal(dsh.runCommand("dsh-turns", sessionId, "--grep", "stuck").length, 1),
  );
  const result = dsh.spawnCommand("dsh-tombstone", sessionId, "--turn", "1");
  assert.deepEqual([result.status, /a turn is running/.test(result.stderr)], [75, true]);
  const slowChildId = dsh.findChildId(sessionId, "slow");
  dsh.runCommand("dsh-retire", sessionId, "--child", slowChildId);
  assert.deepEqual(dsh.readChildLabels(sessionId), []);
  dsh.runCommand("dsh-restore", sessionId, "--child", slowChildId);
  assert.equal(dsh.runCommand("dsh-find-catalog", sessionId, "--running").length, 1);
  await dsh.restartAndValidate();
});

test("after plugin removal, DSH starts and edits of open sessions fail as busy", async () => {
  await dsh.stopHost();
  assert.deepEqual(fs.readdirSync(getHostsDirectory(dsh)), []);
  dsh.runCommand("dsh-setup", "plugin", "--profile", "web", "--remove");
  await dsh.startHost();
  await dsh.sendPrompt(sessionId, "plain");
  const attemptEdit = () => dsh.spawnCommand("dsh-tombstone", sessionId, "--turn", "1");
  assert.equal(attemptEdit().status, 75);
  assert.match(attemptEdit().stderr, /install the plugin with `dsh-setup plugin`/);
  dsh.runCommand("dsh-setup", "plugin");
  assert.match(attemptEdit().stderr, /installed but not loaded; restart DSH/);
});
