// Commands that add, move or delete sessions while DSH is running.

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { after, before, test } from "node:test";

import { getAnswer, readMeterPercent } from "./controls.js";
import { Dsh, formatToolStep, waitUntil } from "./harness.js";

let dsh;
before(async () => (dsh = await Dsh.startWithPlugin()));
after(() => dsh.close());

const readStorage = (name) => fs.readFileSync(path.join(dsh.home, "storages", name), "utf8");
const getSidebarRows = (page, title) => page.getByRole("treeitem").filter({ hasText: title });

function listWorkspacePaths(sessionId) {
  const workspaces = Object.values(JSON.parse(readStorage("workspace.json")).tables.workspaces);
  return workspaces.filter((row) => row.sessionIds.includes(sessionId)).map((row) => row.path);
}

test("an open session is deleted, restored and moved without a restart", async () => {
  const sessionId = await dsh.createSession("wandering");
  const reminder = { title: "later", prompt: "PROMPT reminded", after_seconds: 3600 };
  await dsh.sendPrompt(sessionId, `plan\n${formatToolStep("schedule_create", reminder)}`);
  const page = await dsh.openSessionPage("wandering");
  await getAnswer(page, "plan").waitFor();

  const [receipt] = dsh.runCommand("dsh-rm-session", sessionId, "--wait=10");
  assert.deepEqual([receipt.schedules, receipt.registryPending], [1, undefined]);
  assert.ok(!(readStorage("workspace.json") + readStorage("schedule.json")).includes(sessionId));
  await getSidebarRows(page, "wandering").waitFor({ state: "detached" });

  dsh.runCommand("dsh-restore", "--last");
  assert.ok(readStorage("schedule.json").includes(sessionId));
  assert.deepEqual(listWorkspacePaths(sessionId), [dsh.projectDirectory]);
  await getSidebarRows(page, "wandering").last().waitFor();
  await dsh.sendPrompt(sessionId, "restored");

  const projectDirectory = path.join(dsh.scratchDirectory, "second-project");
  fs.mkdirSync(projectDirectory);
  dsh.runCommand("dsh-mv-session", "--wait=10", sessionId, projectDirectory);
  await getSidebarRows(page, "second-project").last().waitFor();
  const step = formatToolStep("bash", { command: "touch here", description: "mark" });
  await dsh.sendPrompt(sessionId, `where\n${step}`);
  assert.deepEqual(fs.readdirSync(projectDirectory), ["here"]);
  await page.close();
  await dsh.restartAndValidate();
  assert.deepEqual(listWorkspacePaths(sessionId), [projectDirectory]);
});

test("a squashed session has the state, meter and next request of its origin", async () => {
  const originId = await dsh.createSession("too long");
  const executeCommand = (line) =>
    dsh.callRpcWithArgs("commands/execute", { agentId: originId, line, submittedAttachments: [] });
  await dsh.sendPrompt(originId, `first\n${"x".repeat(20_000)}`);
  await dsh.sendPrompt(originId, "second");
  await executeCommand("/compact");
  const goalStep = formatToolStep("create_goal", { objective: "finish", max_goal_rounds: 2 });
  await dsh.sendPrompt(originId, `aim\n${goalStep}`);
  await dsh.waitUntilIdle(originId);
  await dsh.sendPrompt(originId, `large\n${"x".repeat(200_000)}`);
  await executeCommand("/plan");
  const todos = [{ content: "write tests", status: "in_progress" }];
  await dsh.sendPrompt(originId, `recent\n${formatToolStep("todo_write", { todos })}`);
  // Turn 4 is the goal's first round.
  dsh.runCommand("dsh-tombstone", originId, "--turn", "4");
  const [{ turn }] = dsh.runCommand("dsh-turns", originId, "--grep", "PROMPT large");
  dsh.runCommand("dsh-tombstone", originId, "--turn", `${turn}`);

  const input = dsh.spawnCommand("dsh-cat-log", originId, "--squash").stdout;
  const { stdout } = spawnSync("dsh-write-log", ["--new"], { input, env: dsh.env });
  const copyId = JSON.parse(stdout).session;
  assert.deepEqual(listWorkspacePaths(copyId), [dsh.projectDirectory]);
  const readState = async (sessionId) => {
    const { values } = await dsh.callRpc("session/projections", { sessionId });
    const { title, todos, plan, permissions, modelSelection, goal, contextPressure } = values;
    const { projectedTokens } = contextPressure;
    return { title, todos, plan, permissions, modelSelection, goal: goal.goal, projectedTokens };
  };
  const state = await readState(copyId);
  assert.deepEqual(state, await readState(originId));
  assert.deepEqual([state.todos, state.plan.active, state.goal.objective], [todos, true, "finish"]);

  await dsh.callRpc("session/rename", { sessionId: copyId, title: "squashed" });
  const page = await dsh.openSessionPage("squashed");
  await getAnswer(page, "recent").waitFor();
  await waitUntil(async () => assert.ok((await readMeterPercent(page)) < 3));
  await page.close();

  // After a hide, a host that keeps running merges the system prompts, so both are resumed.
  await dsh.restartAndValidate();
  const readNextRequest = async (sessionId) => {
    await dsh.sendPrompt(sessionId, "next");
    // DSH adds a clock reading to the new prompt of only one of the sessions.
    const messages = await dsh.readLastRequest();
    return messages.slice(0, messages.findLastIndex(({ role }) => role === "assistant") + 1);
  };
  assert.deepEqual(await readNextRequest(copyId), await readNextRequest(originId));
  dsh.runCommand("dsh-fsck", copyId);
});
