// Every edit of an open session, in each state in which DSH can have opened it.

import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { after, before, test } from "node:test";
import { zstdCompressSync } from "node:zlib";

import { Dsh, formatSubagentStep, formatToolStep, waitUntil } from "./harness.js";

const STATES = [
  ...["resumed twice", "resumed once", "torn after a resume", "torn in its last turn"],
  ...["migrated from v0", "migrated from v3", "new"],
];
const idsByState = new Map();

let dsh;
after(() => dsh.close());

async function createSession(state) {
  const sessionId = await dsh.createSession(state);
  idsByState.set(state, sessionId);
  await dsh.sendPrompt(sessionId, "turn-1 hello");
  const toolStep = formatToolStep("bash", { command: "echo OUT-2", description: "print" });
  await dsh.sendPrompt(sessionId, `turn-2 tool\n${toolStep}`);
  await dsh.sendPrompt(sessionId, `turn-3 delegate\n${formatSubagentStep("old child")}`);
  await dsh.waitUntilIdle(sessionId);
}

/** Copies the sessions that DSH recorded in format `version` into `projectPath` in the home. */
function storeOldSessions(version, projectPath) {
  const directory = path.join(import.meta.dirname, `old-logs/v${version}`);
  for (const fileName of fs.readdirSync(directory)) {
    const [header, ...events] = fs
      .readFileSync(path.join(directory, fileName), "utf8")
      .replaceAll("/srv/demo", dsh.projectDirectory)
      .split(/(?<=\n)/);
    const sessionPath = path.join(projectPath, JSON.parse(header).id);
    const frames = [header, events.join("")].map((text) => zstdCompressSync(text));
    fs.mkdirSync(sessionPath);
    const logName = version ? `session.v${version}.jsonl.zstd` : "session.jsonl.zstd";
    fs.writeFileSync(path.join(sessionPath, logName), Buffer.concat(frames));
  }
  idsByState.set(`migrated from v${version}`, `old-v${version}`);
}

/** Opens the session as a page does, without a prompt. Listing its commands resumes it. */
async function resumeSession(state) {
  const sessionId = idsByState.get(state);
  await dsh.callRpcWithArgs("commands/list", { agentId: sessionId });
  await waitUntil(() => assert.equal(dsh.readSessionRecord(sessionId).busy, true));
}

before(async () => {
  dsh = await Dsh.startWithPlugin();
  await Promise.all(STATES.slice(0, 4).map(createSession));
  await dsh.stopHost();
  await dsh.startHost();
  for (const state of ["resumed twice", "torn after a resume"]) await resumeSession(state);
  await dsh.stopHost();
  const getLogPath = (state) => dsh.readSessionRecord(idsByState.get(state)).log;
  const partialFrame = zstdCompressSync('{"type":"turn/start"}\n').subarray(0, 12);
  fs.appendFileSync(getLogPath("torn after a resume"), partialFrame);
  const tornPath = getLogPath("torn in its last turn");
  fs.truncateSync(tornPath, fs.statSync(tornPath).size - 9);
  for (const version of [0, 3]) storeOldSessions(version, path.join(tornPath, "../.."));
  await dsh.startHost();
  await createSession("new");
});

for (const state of STATES) {
  test(`every live edit applies to a session that is ${state}`, async () => {
    const sessionId = idsByState.get(state);
    await resumeSession(state);
    const runEdit = (command, ...args) => dsh.runCommand(command, sessionId, ...args);
    const readLiveCatalog = async () =>
      (await dsh.callRpc("session/projections", { sessionId })).values.subagentCatalog;
    // The rewrites come first, because an append would change the state of DSH's writer.
    const childId = dsh.findChildId(sessionId, "old child");
    for (const args of [
      ["dsh-rm-subagent", childId],
      ["dsh-retire", "--child", childId],
    ]) {
      runEdit(...args);
      assert.deepEqual(await readLiveCatalog(), []);
      const body = { parentSessionId: sessionId, subagentId: childId };
      assert.equal((await dsh.fetchJson("/dsh-plugin-subagent-delete/restore", body)).status, 200);
      assert.equal((await readLiveCatalog()).length, 1);
    }
    runEdit("dsh-erase", "--turn", "1", "--yes");
    runEdit("dsh-tombstone", "--from", "2");
    runEdit("dsh-restore", "--turn", "2-");
    runEdit("dsh-tombstone", "--turn", "2", "--work");

    await dsh.sendPrompt(sessionId, "probe");
    const request = JSON.stringify(await dsh.readLastRequest());
    const markers = ["turn-1 hello", "turn-2 tool", '"text":"OUT-2', "turn-3 delegate"];
    assert.deepEqual(
      markers.map((marker) => request.includes(marker)),
      [false, true, false, true],
    );
  });
}

test("a repair adds the copied sessions to their workspace, and all sessions load", async () => {
  const reports = dsh.runCommand("dsh-fsck", "--all", "--repair");
  assert.deepEqual(
    reports.flatMap((report) => report.repaired ?? []).map(({ code }) => code),
    ["not-in-workspace", "not-in-workspace"],
  );
  await dsh.restartAndValidate();
});
