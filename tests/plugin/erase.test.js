// A canary passes through every tool and slash command of a running DSH, and is then erased.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import { after, before, test } from "node:test";

import { findWord } from "./canary-scanner.js";
import { Dsh, formatToolStep, HOST_SCRIPT, waitUntil } from "./harness.js";

const CANARIES = { turn: "CANARY7f3a9c51e2d84b60", secret: "CANARY1b6e04d9a7c3f528" };
const PNG_IMAGE =
  "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";

let dsh, tempDirectory;
before(async () => {
  tempDirectory = fs.realpathSync(fs.mkdtempSync(path.join(os.tmpdir(), "dsh-")));
  dsh = await Dsh.startWithPlugin(undefined, { TMPDIR: tempDirectory }, (dsh) => {
    dsh.runCommand("dsh-setup", "plugin", "--profile", "web");
    // DSH resolves its own packages only for a plugin inside the profile.
    const pluginPath = path.join(dsh.home, "profiles/web/unknown-records.mjs");
    fs.copyFileSync(path.join(import.meta.dirname, "unknown-records.mjs"), pluginPath);
    dsh.patchRows.push({ insert: [{ id: "unknown-records", name: pluginPath }] });
  });
  execFileSync("git", ["init", "--quiet", dsh.projectDirectory]);
});
after(async () => {
  await dsh.close();
  fs.rmSync(tempDirectory, { recursive: true, force: true });
});

const findCanary = (canary) => findWord(canary, dsh.home, tempDirectory);
const readEvents = (sessionId, type) =>
  dsh.runCommand("dsh-cat-log", sessionId, "--type", type).slice(1);
const getGatePath = (name) => path.join(dsh.scratchDirectory, name);
const formatGateCommand = (name) => `until [ -e ${getGatePath(name)} ]; do sleep 0.2; done`;
const openGate = (name) => fs.writeFileSync(getGatePath(name), "");

/** Returns a call of each of `toolNames`. A tool without a script gets invalid arguments. */
function buildToolSteps(canary, sessionId, toolNames) {
  const [file_path, description] = [`${canary}.txt`, canary];
  const prompt = `PROMPT child\n${canary}`;
  const printCommand = `yes ${canary} | head -n 9000`;
  const jobCommand = `${printCommand}; API_KEY=${canary}; ${formatGateCommand(`${sessionId}-job`)}`;
  const calls = [
    ["write", { file_path, content: `${canary}\n` }],
    ["read", { file_path }],
    ["edit", { file_path, old_string: canary, new_string: `${canary} edited` }],
    ["grep", { pattern: canary }],
    ["glob", { pattern: `${canary}*` }],
    ["read_image", { file_path }],
    ["bash", { description, command: printCommand }],
    ["bash", { description, command: jobCommand, run_in_background: true }],
    ["todo_write", { todos: [{ content: canary, status: "pending" }] }],
    ["skill", { name: canary }],
    ["schedule_create", { title: canary, prompt: canary, after_seconds: 10 ** 7 }],
    ["create_goal", { objective: canary, max_goal_rounds: 1 }],
    ["subagent", { description, prompt }],
    ["subagent_fork", { description, prompt }],
    [
      "workflow",
      {
        meta: { name: "flow", description },
        script: `return await agent(${JSON.stringify(prompt)}, { label: "${canary}" })`,
      },
    ],
  ];
  const otherNames = toolNames.filter((name) => !calls.some((call) => call[0] === name));
  const otherCalls = otherNames.map((name) => `${name} ${JSON.stringify({ canary })}`);
  return [
    ...calls.map(([name, input]) => formatToolStep(name, input)),
    `!tool ${otherCalls.join(" && ")}`,
    formatToolStep("bash", { description, command: formatGateCommand(`${sessionId}-turn`) }),
  ];
}

/** Creates a session whose turn 2 spreads `canary`, and leaves its background job running. */
async function recordCanarySession(title, canary) {
  const sessionId = await dsh.createSession(title);
  await dsh.sendPrompt(sessionId, "kept-turn");
  const toolNames = readEvents(sessionId, "request/header")[0].data.header.tools.map(
    (tool) => tool.name,
  );
  const { receiptId } = await dsh.callRpcWithArgs("fileUploads/upload", {
    agentId: sessionId,
    request: { data: btoa(canary), name: `${canary}.txt` },
  });
  await dsh.enqueuePrompt(
    sessionId,
    ["canary-turn", canary, ...buildToolSteps(canary, sessionId, toolNames)].join("\n"),
    { type: "file", receiptId },
    { type: "image", mediaType: "image/png", data: PNG_IMAGE, name: `${canary}.png` },
  );
  const listCalledTools = () => readEvents(sessionId, "tool/call").map(({ data }) => data.name);
  await waitUntil(() => assert.ok(listCalledTools().includes("workflow")));
  await waitUntil(() =>
    assert.equal(listCalledTools().filter((name) => name === "bash").length, 3),
  );
  assert.deepEqual(new Set(listCalledTools()), new Set(toolNames));
  for (const { name } of await dsh.callRpcWithArgs("commands/list", { agentId: sessionId })) {
    const line = `/${name} ${canary}`;
    await dsh.callRpcWithArgs("commands/execute", {
      agentId: sessionId,
      line,
      submittedAttachments: [],
    });
  }
  openGate(`${sessionId}-turn`);
  await dsh.waitUntilIdle(sessionId);
  await dsh.callRpc("session/fork", { sessionId });
  // DSH would copy a project file again in the next turn.
  fs.rmSync(path.join(dsh.projectDirectory, `${canary}.txt`));

  const locations = findCanary(canary).join("\n");
  const expectedLocations = [
    ...["plugin:unknown-records/copy", "command/run", "job/registered", "schedule.json"],
    ...["attachments", "dsh-subprocess-", "dsh-workspace-changes-"],
  ];
  for (const location of expectedLocations) assert.ok(locations.includes(location), location);
  return sessionId;
}

for (const [mode, canary] of Object.entries(CANARIES)) {
  test(`an erased ${mode} remains in no file, page, job or request`, async () => {
    const sessionId = await recordCanarySession(`erased ${mode}`, canary);
    const page = await dsh.openSessionPage(`erased ${mode}`);
    await page.getByText(canary).first().waitFor();
    const secretsPath = path.join(dsh.scratchDirectory, "secrets");
    fs.writeFileSync(secretsPath, canary);
    const selector = mode === "turn" ? [sessionId, "--turn", "2"] : ["--secrets", secretsPath];
    const receipts = dsh.runCommand("dsh-erase", ...selector, "--yes");
    assert.ok(receipts.some((receipt) => receipt.jobs));
    assert.deepEqual(findCanary(canary), []);
    await waitUntil(async () =>
      assert.equal((await page.content()).match(`.{0,200}${canary}`)?.[0], undefined),
    );
    await page.close();

    const countSettledJobs = () => readEvents(sessionId, "job/settled").length;
    const settledCount = countSettledJobs();
    openGate(`${sessionId}-job`);
    await waitUntil(() => assert.equal(countSettledJobs(), settledCount + 1));
    await dsh.waitUntilIdle(sessionId);
    const job_id = readEvents(sessionId, "job/settled").at(-1).data.jobId;
    const steps = [
      formatToolStep("job_list", {}),
      formatToolStep("job_output", { job_id }),
      formatToolStep("schedule_list", {}),
      formatToolStep("write", { file_path: `${mode}.txt`, content: "kept" }),
    ];
    await dsh.sendPrompt(sessionId, ["further-turn", ...steps].join("\n"));
    const request = JSON.stringify(await dsh.readLastRequest());
    assert.ok(request.includes("kept-turn") && !request.includes(canary));
    assert.equal(readEvents(sessionId, "workspace/changes").length, 2);
    assert.deepEqual(findCanary(canary), []);
  });
}

test("after a restart, every session loads with an exact meter and without a canary", async () => {
  await dsh.restartAndValidate();
  const output = execFileSync(HOST_SCRIPT, ["load", dsh.home], { env: dsh.env, encoding: "utf8" });
  for (const { session, messageTokens } of output.trim().split("\n").map(JSON.parse)) {
    const turns = dsh.runCommand("dsh-turns", session);
    assert.equal(
      messageTokens,
      turns.reduce((sum, turn) => sum + turn.tokens, 0),
      session,
    );
  }
  // DSH truncates long output inside a canary. A piece of 12 characters must not remain.
  const pieces = Object.values(CANARIES).flatMap((canary) => [
    canary.slice(0, 12),
    canary.slice(-12),
  ]);
  assert.deepEqual(pieces.flatMap(findCanary), []);
});
