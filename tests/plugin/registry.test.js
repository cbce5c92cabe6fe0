// The channel's `release` and `registry` requests, and the host report.

import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { zstdCompressSync } from "node:zlib";

import { connectChannel, sendAuthorizedRequest } from "./channel-client.js";
import { getAnswer, getComposer } from "./controls.js";
import { Dsh, formatSubagentStep, formatToolStep, waitUntil } from "./harness.js";

let dsh;
before(async () => (dsh = await Dsh.startWithPlugin()));
after(() => dsh.close());

const releaseSession = (sessionId) => sendAuthorizedRequest(dsh, { op: "release" }, sessionId);
const sendUpdates = (...updates) => sendAuthorizedRequest(dsh, { op: "registry", updates });
const readStorage = (name) => fs.readFileSync(path.join(dsh.home, "storages", name), "utf8");
const getSidebarRow = (page, title) => page.getByRole("treeitem").filter({ hasText: title }).last();
const getSessionDirectory = (sessionId) => path.dirname(dsh.readSessionRecord(sessionId).log);

async function createAnsweredSession(title, prompt = "first") {
  const sessionId = await dsh.createSession(title);
  await dsh.sendPrompt(sessionId, prompt);
  return sessionId;
}

test("dsh-setup reports the version, directories, presets and features of DSH", async () => {
  await waitUntil(() => {
    const hosts = dsh.runCommand("dsh-setup").filter(({ kind }) => kind === "host");
    assert.deepEqual(
      hosts.map((host) => [host.running, host.profile]),
      [[true, "web"]],
    );
    const [{ dshVersion, directories, presets }] = hosts;
    assert.match(dshVersion, /^0\.\d+\.\d+/);
    assert.deepEqual(
      [directories.sessions, directories.storage, directories.attachments],
      ["sessions", "storages", "attachments/v1"].map((name) => path.join(dsh.home, name)),
    );
    assert.match(directories.spill, /dsh-spill-/);
    assert.ok(presets.includes("standard"));
    assert.deepEqual(dsh.listDisabledFeatures(), []);
  });
});

test("release and registry are rejected without authorization or with invalid updates", async () => {
  const sessionId = await createAnsweredSession("guarded");
  const { socket, sendRequest } = connectChannel(dsh);
  assert.ok((await sendRequest({ op: "open", home: true, protocol: 2 })).challenge);
  for (const op of ["prove", "registry", "release"]) {
    assert.ok((await sendRequest({ op, updates: [] })).error);
  }
  socket.destroy();
  const request = { op: "registry", updates: [] };
  assert.match((await sendAuthorizedRequest(dsh, request, sessionId)).error, /not authorized/);
  for (const fields of [{ lists: ["other"] }, { schedules: { task: {} } }]) {
    assert.match((await sendUpdates({ session: sessionId, ...fields })).error, /invalid update/);
  }
  assert.match((await sendUpdates({ session: "absent", workspace: null })).error, /has no log/);
});

test("release is busy while a turn, a subagent or a background job is running", async () => {
  const jobInput = { command: "sleep 600", description: "wait", run_in_background: true };
  const jobOwnerId = await createAnsweredSession("job", `run\n${formatToolStep("bash", jobInput)}`);
  assert.match((await releaseSession(jobOwnerId)).busy, /a background job is running/);
  const step = formatSubagentStep("slow", "wait\n!hang");
  const parentId = await createAnsweredSession("parent", `start\n${step}`);
  await dsh.waitUntilIdle(parentId, 1);
  assert.match((await releaseSession(parentId)).busy, /a subagent is running/);
  await dsh.enqueuePrompt(parentId, "stuck\n!hang");
  await waitUntil(async () => assert.match((await releaseSession(parentId)).busy, /a turn is/));
});

test("a released session stays unlocked in its tab, and opens again at the next prompt", async () => {
  const sessionId = await createAnsweredSession("released");
  const page = await dsh.openSessionPage("released");
  await getAnswer(page, "first").waitFor();
  await getComposer(page).fill("PROMPT second");
  assert.deepEqual(await releaseSession(sessionId), {});
  await sleep(1500);
  assert.equal(dsh.readSessionRecord(sessionId).busy, false);
  assert.equal(await getComposer(page).innerText(), "PROMPT second");
  await getComposer(page).press("Enter");
  await getAnswer(page, "second").waitFor();
  assert.equal(dsh.readTurnStates(sessionId).length, 2);
  await page.close();
});

test("registry removes, restores and moves a session in the files and in the sidebar", async () => {
  const reminder = { title: "soon", prompt: "PROMPT reminded", after_seconds: 3600 };
  const step = formatToolStep("schedule_create", reminder);
  const session = await createAnsweredSession("listed", `plan\n${step}`);
  const schedules = JSON.parse(readStorage("schedule.json")).tables.tasks;
  const [taskId] = Object.keys(schedules);
  await dsh.callRpc("workspace/pinSession", { sessionId: session });
  const page = await dsh.openSessionPage("listed");
  await getAnswer(page, "plan").waitFor();

  const [directory, backupPath] = [getSessionDirectory(session), `${dsh.home}.backup`];
  const cachePath = path.join(dsh.home, `storages/session_projcache/sessions/${session}.json`);
  assert.deepEqual(await releaseSession(session), {});
  fs.renameSync(directory, backupPath);
  fs.rmSync(cachePath);
  const removal = { session, remove: true, removeSchedules: [taskId] };
  assert.deepEqual([await sendUpdates(removal), await sendUpdates(removal)], [{}, {}]);
  assert.ok(!(readStorage("workspace.json") + readStorage("schedule.json")).includes(session));
  await getSidebarRow(page, "listed").waitFor({ state: "detached" });
  await waitUntil(async () => {
    const isShown = await getAnswer(page, "plan").isVisible();
    assert.ok(!isShown || (await page.getByText("This session was deleted").isVisible()));
  });
  assert.deepEqual([fs.existsSync(directory), fs.existsSync(cachePath)], [false, false]);

  // The session returns in another project, without a cache record.
  const workspace = path.join(dsh.scratchDirectory, "second-project");
  const [projectName, secondName] = ["demo--", "second-project--"];
  const newDirectory = directory.replace(projectName, secondName);
  fs.mkdirSync(workspace);
  const logPath = path.join(backupPath, "session.v4.jsonl.zstd");
  const [header, ...events] = dsh.spawnCommand("dsh-cat-log", logPath).stdout.split(/(?<=\n)/);
  const texts = [`${JSON.stringify({ ...JSON.parse(header), cwd: workspace })}\n`, events.join("")];
  fs.writeFileSync(logPath, Buffer.concat(texts.map((text) => zstdCompressSync(text))));
  fs.cpSync(backupPath, newDirectory, { recursive: true });
  const addition = { session, workspace, lists: ["pinnedSessionIds"], schedules: {} };
  assert.deepEqual([await sendUpdates(addition), await sendUpdates(addition)], [{}, {}]);
  const { global: lists, tables } = JSON.parse(readStorage("workspace.json"));
  const owners = Object.values(tables.workspaces).filter((row) => row.sessionIds.includes(session));
  assert.deepEqual(
    [owners.map((row) => row.path), lists.pinnedSessionIds],
    [[workspace], [session]],
  );
  const projectRow = getSidebarRow(page, "second-project");
  if ((await projectRow.getAttribute("aria-expanded")) === "false") await projectRow.click();
  await getSidebarRow(page, "listed").click();
  await getAnswer(page, "plan").waitFor();

  schedules[taskId].record.scheduledAt = new Date().toISOString();
  assert.deepEqual(await sendUpdates({ ...addition, schedules }), {});
  assert.ok(readStorage("schedule.json").includes(taskId));
  await waitUntil(async () =>
    assert.match(JSON.stringify(await dsh.readLastRequest()), /reminded/),
  );
  await page.close();
});

test("registry archives a session, and the report stays after DSH exits", async () => {
  const session = await createAnsweredSession("archived");
  const update = { session, workspace: null, lists: ["archivedSessionIds"], schedules: {} };
  assert.deepEqual(await sendUpdates(update), {});
  assert.deepEqual(JSON.parse(readStorage("workspace.json")).global.archivedSessionIds, [session]);
  await dsh.stopHost();
  const { running, directories } = dsh.runCommand("dsh-setup").at(-1);
  assert.deepEqual([running, directories.storage], [false, path.join(dsh.home, "storages")]);
  await dsh.startHost();
  await dsh.restartAndValidate();
});
