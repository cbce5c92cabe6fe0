// Effects of deleting or importing a session that only the web host exposes: schedules and the
// sidebar.

import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { getAnswer } from "./controls.js";
import { Dsh, formatSubagentStep, formatToolStep, waitUntil } from "./harness.js";

let dsh;
before(async () => (dsh = await Dsh.startWithPlugin()));
after(() => dsh.close());

async function runWhileStopped(action) {
  await dsh.stopHost();
  action();
  await dsh.startHost();
}

test("a deleted session's schedule fires only after the session is restored", async () => {
  const sessionId = await dsh.createSession("scheduled");
  const reminder = { title: "soon", prompt: "PROMPT reminded", after_seconds: 8 };
  await dsh.sendPrompt(sessionId, `plan\n${formatToolStep("schedule_create", reminder)}`);
  const fireTimeMs = Date.now() + 8000;
  await runWhileStopped(() =>
    assert.equal(dsh.runCommand("dsh-rm-session", sessionId)[0].schedules, 1),
  );
  await sleep(Math.max(fireTimeMs - Date.now(), 0) + 2000);
  assert.deepEqual([await dsh.readLastRequest(), dsh.runCommand("dsh-ls-sessions")], [[], []]);

  await runWhileStopped(() => dsh.runCommand("dsh-restore", "--trashed", sessionId));
  await waitUntil(async () =>
    assert.match(JSON.stringify(await dsh.readLastRequest()), /reminded/),
  );
});

const readFiles = (directory) =>
  fs
    .readdirSync(directory, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => path.join(entry.parentPath, entry.name))
    .map((filePath) => [filePath, fs.readFileSync(filePath, "base64")]);

const readWorkspaceFile = () =>
  JSON.parse(fs.readFileSync(path.join(dsh.home, "storages/workspace.json"), "utf8"));

/** Returns the title and the directory name of each workspace, in sidebar order. */
function readSidebar() {
  const { global, tables } = readWorkspaceFile();
  const rows = global.workspaceIds.map((id) => tables.workspaces[id]);
  return rows.map((row) => [row.title, path.basename(row.path)]);
}

function createProject(name) {
  const directory = path.join(dsh.scratchDirectory, name);
  fs.mkdirSync(directory, { recursive: true });
  return directory;
}

/** Asserts that DSH lists the session in `directory`, runs tools there and sends its image. */
async function assertSessionContinues(sessionId, directory) {
  const { items } = await dsh.callRpcWithArgs("session/list", { _request: {} });
  const summary = items.find((item) => item.sessionId === sessionId);
  assert.deepEqual(
    [summary.cwd, summary.blank, summary.projections.values.title],
    [directory, false, "travelling"],
  );
  const workspaces = Object.values(readWorkspaceFile().tables.workspaces);
  assert.equal(workspaces.find((row) => row.sessionIds.includes(sessionId)).path, directory);
  const step = formatToolStep("bash", { command: "touch here", description: "mark" });
  await dsh.sendPrompt(sessionId, `where ${crypto.randomUUID()}\n${step}`);
  assert.deepEqual(fs.readdirSync(directory), ["here"]);
  assert.equal(JSON.stringify(await dsh.readLastRequest()).match(/"type":"image"/g).length, 1);
}

test("a home and its ZIP export are imported into an empty and a used home", async () => {
  const [sourceHome, archivePath] = ["backup", "export.zip"].map((name) =>
    path.join(dsh.scratchDirectory, name),
  );
  const oldRoot = createProject("old");
  dsh.projectDirectory = createProject("old/shop");
  const sessionId = await dsh.createSession("travelling");
  const data = fs.readFileSync(new URL("screenshot.png", import.meta.url), "base64");
  const image = { type: "image", mediaType: "image/png", name: "shot.png", data };
  await dsh.enqueuePrompt(sessionId, "look", image);
  await dsh.waitForAnswer(sessionId, "look");
  await dsh.sendPrompt(sessionId, `delegate\n${formatSubagentStep("helper")}`);
  await dsh.waitUntilIdle(sessionId);
  const [workspaceId] = readWorkspaceFile().global.workspaceIds;
  await dsh.callRpc("workspace/rename", { workspaceId, title: "My shop" });
  await dsh.callRpc("workspace/pinSession", { sessionId });
  const query = new URLSearchParams({ sessionId, includeDescendants: "true" });
  const response = await fetch(`${dsh.origin}/api/session.export?${query}`, {
    headers: { cookie: dsh.cookie },
  });
  fs.writeFileSync(archivePath, await response.bytes());
  await dsh.sendPrompt(sessionId, "after the export");

  const importSource = (source, name) => {
    createProject(`${name}/shop`);
    return dsh.runCommand("dsh-mv-session", source, "--from", oldRoot, createProject(name))[0];
  };
  const clearHome = () => {
    for (const name of ["sessions", "attachments", "storages"]) {
      fs.rmSync(path.join(dsh.home, name), { recursive: true });
    }
  };
  let sourceFiles;
  await runWhileStopped(() => {
    for (const name of ["sessions", "attachments", "storages"]) {
      fs.cpSync(path.join(dsh.home, name), path.join(sourceHome, name), { recursive: true });
    }
    sourceFiles = readFiles(sourceHome);
    clearHome();
    assert.equal(importSource(archivePath, "first").subagents.length, 1);
  });
  // The sidebar opens with only the project of the latest session expanded.
  const page = await dsh.openSessionPage("travelling");
  await getAnswer(page, "look").waitFor();
  await page.getByRole("treeitem", { expanded: true }).getByText("shop").waitFor();
  await page.close();
  await assertSessionContinues(sessionId, createProject("first/shop"));

  // The home is now in use, and its copy has diverged from the source home.
  const copy = importSource(sourceHome, "second");
  assert.equal(copy.sourceSession, sessionId);
  assert.deepEqual(readSidebar(), [
    ["My shop", "shop"],
    ["shop", "shop"],
  ]);
  await assertSessionContinues(copy.session, createProject("second/shop"));
  assert.equal(dsh.findChildId(copy.session, "helper"), copy.subagents[0]);

  await runWhileStopped(() => {
    const findings = dsh.runCommand("dsh-fsck", "--all").flatMap((report) => report.findings);
    assert.deepEqual(findings, []);
    const filesBefore = readFiles(path.join(dsh.home, "sessions"));
    for (const source of [sourceHome, archivePath]) {
      assert.equal(importSource(source, "third").status, "skipped");
    }
    assert.deepEqual(readFiles(path.join(dsh.home, "sessions")), filesBefore);
    clearHome();
    assert.equal(importSource(sourceHome, "third").status, "imported");
  });
  assert.deepEqual(readSidebar(), [["My shop", "shop"]]);
  assert.deepEqual(readWorkspaceFile().global.pinnedSessionIds, [sessionId]);
  await assertSessionContinues(sessionId, createProject("third/shop"));

  dsh.runCommand("dsh-rm-session", sessionId, "--permanent");
  fs.rmSync(path.join(dsh.home, "attachments"), { recursive: true });
  assert.equal(importSource(archivePath, "fourth").attachments, 1);
  await assertSessionContinues(sessionId, createProject("fourth/shop"));
  assert.deepEqual(readFiles(sourceHome), sourceFiles);
});

test("a running DSH replaces an emptied workspace, and an undo restores it", async () => {
  for (const name of ["below", "middle", "above"]) {
    dsh.projectDirectory = createProject(name);
    await dsh.sendPrompt(await dsh.createSession(name), "hello");
  }
  const workspaceId = readWorkspaceFile().global.workspaceIds[1];
  await dsh.callRpc("workspace/rename", { workspaceId, title: "Custom" });
  const sidebarBefore = readSidebar();
  const args = ["--wait=10", "--from", createProject("middle"), createProject("renamed")];
  assert.equal(dsh.runCommand("dsh-mv-session", ...args)[0].registryPending, undefined);
  assert.deepEqual(readSidebar(), sidebarBefore.with(1, ["Custom", "renamed"]));
  dsh.runCommand("dsh-restore", "--last");
  assert.deepEqual(readSidebar(), sidebarBefore);
});
