// Each capability that the plugin probes is removed in turn. Only its own feature may stop working.

import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { after, before, test } from "node:test";

import { REMOVED_IN_NEWER_DSH } from "./as-newer.js";
import { sendAuthorizedRequest } from "./channel-client.js";
import { getAnswer, getButton, hideTurn } from "./controls.js";
import { Dsh, formatSubagentStep, formatToolStep, waitUntil } from "./harness.js";

let dsh, sessionId;
before(async () => {
  dsh = await Dsh.startWithPlugin(undefined, { DSH_TEST_AS_NEWER: "1" });
  sessionId = await dsh.createSession("probed");
  for (const prompt of ["word-1", "word-2"]) await dsh.sendPrompt(sessionId, prompt);
  await dsh.sendPrompt(sessionId, `start\n${formatSubagentStep("done")}`);
  await dsh.waitUntilIdle(sessionId);
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "2");
});
after(() => dsh.close());

let promptCount = 0;
const isSuccess = (reply) => !reply.error && !reply.busy;
const sendUpdate = async (update) =>
  isSuccess(await sendAuthorizedRequest(dsh, { op: "registry", updates: [update] }));

/** Each uses one feature, and returns whether it worked. All but the first need `scratchId`. */
const FEATURE_CHECKS = {
  async tools(scratchId) {
    const step = formatToolStep("list_subagents", {});
    await dsh.sendPrompt(scratchId, `list-${(promptCount += 1)}.\n${step}`);
    return !dsh.runCommand("dsh-cat-log", scratchId, "--type", "tool/result").at(-1).data.message
      .isError;
  },
  commands: async (scratchId) => Boolean(await dsh.runSlashCommand(scratchId, "/unhide")),
  async forks() {
    const [{ endSeq: atSeq }] = dsh.runCommand("dsh-turns", sessionId, "--turn", "3");
    const { sessionId: forkId } = await dsh.callRpc("session/fork", { sessionId, atSeq });
    return dsh.readTurnStates(forkId)[1] === "hidden";
  },
  async routes() {
    const url = `${dsh.origin}/dsh-plumbing/changes`;
    const readReply = async (cookie) => (await fetch(url, { headers: { cookie } })).text();
    assert.doesNotMatch(await readReply(""), /"ok":true/);
    return (await readReply(dsh.cookie)).includes('"ok":true');
  },
  projections: async (scratchId) =>
    "plumbingRevision" in
    (await dsh.callRpc("session/projections", { sessionId: scratchId })).values,
  channel: (scratchId) => dsh.spawnCommand("dsh-tombstone", scratchId, "-t", "1").status === 0,
  rewrite: (scratchId) => dsh.spawnCommand("dsh-restore", scratchId, "-t", "1").status === 0,
  registry: (session) => sendUpdate({ session, workspace: dsh.projectDirectory }),
  schedules: (session) => sendUpdate({ session, remove: true, removeSchedules: ["absent"] }),
  release: async (scratchId) =>
    isSuccess(await sendAuthorizedRequest(dsh, { op: "release" }, scratchId)),
};
const CHANNEL_FEATURES = ["rewrite", "registry", "schedules", "release"];

/** Returns the features that do not work, without those that depend on one of them. */
async function listFailingFeatures() {
  const scratchId = await dsh.createSession("scratch");
  const failing = [];
  for (const [feature, checkFeature] of Object.entries(FEATURE_CHECKS)) {
    const isDependent =
      (failing.includes("channel") && CHANNEL_FEATURES.includes(feature)) ||
      (failing.includes("registry") && feature === "schedules");
    if (!isDependent && !(await checkFeature(scratchId))) failing.push(feature);
  }
  return failing;
}

async function assertDisabledFeatures(expected) {
  assert.deepEqual(await listFailingFeatures(), expected);
  await waitUntil(() => assert.deepEqual(dsh.listDisabledFeatures(), expected));
}

test("a subagent stops with its descendants without drainChildren", async () => {
  const parentId = await dsh.createSession("nested");
  const innerStep = formatSubagentStep("inner", "wait\n!hang");
  await dsh.sendPrompt(
    parentId,
    `start\n${formatSubagentStep("outer", `go\n${innerStep}\n!hang`)}`,
  );
  await dsh.waitUntilIdle(parentId, 2);
  const subagentId = dsh.findChildId(parentId, "outer");
  const body = { parentSessionId: parentId, subagentId, recursive: true };
  const { deleted } = await dsh.fetchJson("/dsh-plugin-subagent-delete/delete", body);
  assert.deepEqual([deleted?.length, dsh.readChildLabels(parentId)], [2, []]);
});

for (const removed of [
  REMOVED_IN_NEWER_DSH,
  [
    "MenuSurface",
    "IconTrashOutlineRegular",
    "useDismissOnOutsidePointer",
    "remote.$on",
    "ctx.on",
    "useSession",
  ],
]) {
  test(`the page's controls work without ${removed.join(", ")}`, async () => {
    dsh.removeCapabilities(removed);
    const page = await dsh.openSessionPage("probed");
    await hideTurn(page, 1);
    await page.getByText("Turns 1–2 are hidden").waitFor();
    await getAnswer(page, "word-2").waitFor({ state: "hidden" });
    await getButton(page, "Undo").waitFor();
    dsh.runCommand("dsh-restore", sessionId, "--turn", "1");
    await getButton(page, "Clean up subagents").click();
    await getButton(page, "Delete done").waitFor();
    const { x, width } = await page.getByRole("dialog").boundingBox();
    assert.ok(x >= 0 && x + width <= page.viewportSize().width);
    await page.mouse.click(400, 500);
    await page.getByRole("dialog").waitFor({ state: "detached" });
    await page.close();
  });
}

test("a page component that throws is replaced by an alert, and the others work", async () => {
  dsh.removeCapabilities(["createPortal"]);
  const page = await dsh.openSessionPage("probed");
  await getButton(page, "Clean up subagents").click();
  await page.getByRole("alert").getByText("does not work in this DSH version").waitFor();
  await page.getByText("Turn 2 is hidden").waitFor();
  await getButton(page, "Free context").waitFor();
  await page.close();
});

// The third item is set if the plugin probes the capability only when it starts.
for (const [removed, expected, needsRestart] of [
  [REMOVED_IN_NEWER_DSH, []],
  [["connection.admit"], []],
  [["jobs.list"], ["release"]],
  [["schedule.getDomain"], ["schedules"]],
  [["workspaceRegistry.indexHeaders"], ["registry"]],
  [["sessionPersistence.tracker"], ["rewrite"]],
  [["sessionProjectionCache.table"], ["rewrite"]],
  [["sessionProjections.registrations"], ["rewrite"]],
  [["tokenMeter.states"], ["rewrite"]],
  [["connection.admit", "connection.requestRejection"], ["routes"]],
  [["webServer.register"], ["routes"], true],
  [["commands.register"], ["commands"], true],
  [["tools.register"], ["tools"], true],
  [["sessionProjections.register"], ["projections"], true],
  [["sessionPersistence.locate"], ["channel"], true],
  [["agents.resume"], ["release"], true],
  [["parentSession", "sessionController.fork"], [], true],
]) {
  test(`without ${removed.join(", ")}, the disabled features are [${expected}]`, async () => {
    if (needsRestart) await dsh.stopHost();
    dsh.removeCapabilities(removed);
    if (needsRestart) await dsh.startHost();
    await assertDisabledFeatures(expected);
  });
}

test("a fork whose origin DSH does not name sends no hidden text", async () => {
  // The host was started without sessionController.fork.
  dsh.removeCapabilities(["parentSession", "parentSource"]);
  const [{ endSeq: atSeq }] = dsh.runCommand("dsh-turns", sessionId, "--turn", "3");
  const { sessionId: forkId } = await dsh.callRpc("session/fork", { sessionId, atSeq });
  await dsh.enqueuePrompt(forkId, "unnamed");
  await waitUntil(() => assert.ok(dsh.runCommand("dsh-turns", forkId)[3].end));
  assert.doesNotMatch(JSON.stringify(await dsh.readLastRequest()), /word-2/);
});

test("a socket that cannot be created disables only the channel, and the error says so", async () => {
  await dsh.stopHost();
  dsh.removeCapabilities([]);
  const hostsPath = path.join(dsh.home, "dsh-plumbing/hosts");
  fs.rmSync(hostsPath, { recursive: true });
  fs.writeFileSync(hostsPath, "");
  await dsh.startHost();
  await assertDisabledFeatures(["channel"]);
  await dsh.sendPrompt(sessionId, "locked");
  const { status, stderr } = dsh.spawnCommand("dsh-tombstone", sessionId, "--turn", "1");
  assert.equal(status, 75);
  assert.match(stderr, /the plugin's channel is disabled \(EEXIST/);
});
