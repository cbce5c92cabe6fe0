// The subagent list, with multiple tabs and concurrent activity.

import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import {
  getAnswer,
  getButton,
  getComposer,
  getEnabledButton,
  hideTurn,
  isUncovered,
  readFocusedLabel,
} from "./controls.js";
import { Dsh, formatSubagentStep, formatToolStep, waitUntil } from "./harness.js";

let dsh;
before(async () => (dsh = await Dsh.startWithCommandWrappers()));
after(() => dsh.close());

async function createSessionWithSteps(title, steps, runningCount = 0) {
  const sessionId = await dsh.createSession(title);
  await dsh.sendPrompt(sessionId, `start\n${steps.join("\n")}`);
  await dsh.waitUntilIdle(sessionId, runningCount);
  return sessionId;
}

async function deleteSubagent(page, label) {
  await getButton(page, `Delete ${label}`).click();
  await getEnabledButton(page, "Delete").click();
}

test("undo and subagent deletion preserve terminals, jobs, subagents, diffs and the draft", async () => {
  const [jobHeartbeatPath, terminalHeartbeatPath] = ["job", "terminal"].map((fileName) =>
    path.join(dsh.scratchDirectory, fileName),
  );
  const formatHeartbeatCommand = (file) => `while sleep 0.1; do echo >> ${file}; done`;
  const steps = [
    formatToolStep("write", {
      file_path: path.join(dsh.projectDirectory, "notes.txt"),
      content: "first draft\n",
    }),
    formatToolStep("bash", {
      command: formatHeartbeatCommand(jobHeartbeatPath),
      description: "heartbeat",
      run_in_background: true,
    }),
    formatSubagentStep("done"),
    formatSubagentStep("slow", "wait\n!hang"),
  ];
  const sessionId = await createSessionWithSteps("undisturbed", steps, 1);
  await dsh.sendPrompt(sessionId, "spare");
  const turn = dsh.readTurnStates(sessionId).length;
  const page = await dsh.openSessionPage("undisturbed", { viewport: { width: 1600, height: 900 } });
  await getButton(page, "Open right sidebar").click();
  await page.getByRole("button", { name: "New terminal" }).first().click();
  await waitUntil(async () => {
    await page.locator(".xterm").click();
    await page.keyboard.type(`${formatHeartbeatCommand(terminalHeartbeatPath)}\n`);
    await sleep(500);
    assert.ok(fs.existsSync(terminalHeartbeatPath));
  });
  await getComposer(page).fill("my draft");

  await hideTurn(page, turn);
  await getButton(page, "Undo").click();
  await getAnswer(page, "spare").waitFor();
  await getButton(page, "Clean up subagents").click();
  await deleteSubagent(page, "done");
  await waitUntil(() => assert.deepEqual(dsh.readChildLabels(sessionId), ["slow"]));

  for (const file of [jobHeartbeatPath, terminalHeartbeatPath]) {
    const { size } = fs.statSync(file);
    await waitUntil(() => assert.ok(fs.statSync(file).size > size + 2));
  }
  assert.equal(dsh.runCommand("dsh-find-catalog", sessionId, "--running").length, 1);
  assert.equal(await getComposer(page).innerText(), "my draft");
  const [, { seq }] = dsh.runCommand("dsh-cat-log", sessionId, "--type", "workspace/changes");
  const diff = await dsh.fetchJson(`/api/changes.diff?sessionId=${sessionId}&seq=${seq}&index=0`);
  assert.match(JSON.stringify(diff), /first draft/);
  await page.close();
});

test("confirmation ignores key repeat and counts descendants, and overlapping deletes all run", async () => {
  const nestedStep = formatSubagentStep("upper", `delegate\n${formatSubagentStep("lower")}`);
  const sessionId = await createSessionWithSteps("confirmation", [
    nestedStep,
    formatSubagentStep("one"),
    formatSubagentStep("two"),
  ]);
  const page = await dsh.openSessionPage("confirmation");
  await getButton(page, "Clean up subagents").click();
  await getButton(page, "Delete upper").focus();
  await page.keyboard.down("Enter");
  await getEnabledButton(page, "Delete, with 1 below it").waitFor();
  for (let repeat = 0; repeat < 5; repeat++) await page.keyboard.down("Enter");
  await page.keyboard.up("Enter");

  const deleteCount = await dsh.countCommandCalls("dsh-rm-subagent", () =>
    dsh.withCommandHook("dsh-rm-subagent", "sleep 2", async () => {
      await deleteSubagent(page, "one");
      await deleteSubagent(page, "two");
      assert.ok(dsh.readChildLabels(sessionId).includes("two"));
      await waitUntil(() => assert.deepEqual(dsh.readChildLabels(sessionId), ["upper", "lower"]));
    }),
  );
  assert.equal(deleteCount, 2);
  await page.close();
});

const getDropdown = (page) => page.getByRole("button", { name: /^\d+ subagent/ });
const getDropdownEntry = (page, label) =>
  page.getByRole("tree", { name: "Subagent sessions" }).getByText(label, { exact: true });

test("deleting and restoring a nested subagent updates the dropdown in another tab", async () => {
  const [page, otherPage] = [
    await dsh.openSessionPage("confirmation"),
    await dsh.openSessionPage("confirmation"),
  ];
  await getDropdown(otherPage).hover();
  await getButton(otherPage, "Expand upper descendants").click();
  await getDropdownEntry(otherPage, "lower").waitFor();
  await getButton(page, "Clean up subagents").click();
  await deleteSubagent(page, "lower");
  await getDropdownEntry(otherPage, "lower").waitFor({ state: "detached" });
  await getButton(page, "Undo").click();
  await getDropdownEntry(otherPage, "lower")
    .or(getButton(otherPage, "Expand upper descendants"))
    .waitFor();
  await Promise.all([page.close(), otherPage.close()]);
});

test("a tab that displays a deleted subagent shows an alert and removes its controls", async () => {
  const sessionId = await createSessionWithSteps("watched", [formatSubagentStep("only")]);
  const page = await dsh.openSessionPage("watched");
  await getDropdown(page).hover();
  await getDropdownEntry(page, "only").click();
  await getAnswer(page, "work").waitFor();
  const controls = getComposer(page).or(getButton(page, "Hide turn 1 from the model"));
  await waitUntil(async () => assert.equal(await controls.count(), 2));

  const [{ childId }] = dsh.runCommand("dsh-rm-subagent", sessionId, "--all-children");
  await page.getByRole("alert").getByText("was deleted").waitFor();
  assert.equal(await controls.count(), 0);
  dsh.runCommand("dsh-restore", sessionId, "--child", childId);
  await page.getByRole("alert").waitFor({ state: "detached" });
  await waitUntil(async () => assert.equal(await controls.count(), 2));
  await page.close();
});

test("the open list updates when a subagent stops, and does not clip long labels", async () => {
  const labels = ["first", "second"].map(
    (suffix) => `${"look through the checkout code ".repeat(3)}${suffix}`,
  );
  const sessionId = await createSessionWithSteps(
    "following",
    [formatSubagentStep(labels[0]), formatSubagentStep(labels[1], "wait\n!hang")],
    1,
  );
  const page = await dsh.openSessionPage("following");
  await getButton(page, "Clean up subagents").click();
  const rows = page.getByRole("dialog").getByRole("listitem");
  await rows
    .last()
    .getByText(/Running$/)
    .waitFor();
  const subagentId = dsh.findChildId(sessionId, labels[1]);
  await dsh.fetchJson("/dsh-plugin-subagent-delete/release", {
    parentSessionId: sessionId,
    subagentId,
  });
  await rows
    .last()
    .getByText(/Not running$/)
    .waitFor();

  const isUnclipped = (element) =>
    element.scrollWidth <= element.clientWidth && element.scrollHeight <= element.clientHeight;
  for (const label of labels)
    assert.ok(await rows.getByText(label, { exact: true }).evaluate(isUnclipped));
  await page.close();
});

test("Clean all reports nested subagents, and the list follows changes from the shell", async () => {
  const nestedStep = formatSubagentStep("upper", `delegate\n${formatSubagentStep("lower")}`);
  const steps = [nestedStep, formatSubagentStep("one"), formatSubagentStep("two")];
  const sessionId = await createSessionWithSteps("counted", steps);
  const [oneId, twoId] = ["one", "two"].map((label) => dsh.findChildId(sessionId, label));
  const page = await dsh.openSessionPage("counted");
  await getButton(page, "Clean up subagents").click();
  await getButton(page, "Clean all").click();
  await getEnabledButton(page, "Delete all 4?").click();
  await page.getByText("Deleted: 4").waitFor();

  // A purge of the trash does not notify DSH.
  await getButton(page, "Trash (3)").click();
  dsh.runCommand("dsh-restore", sessionId, "--child", oneId);
  dsh.runCommand("dsh-restore", sessionId, "--child", twoId);
  await page.getByText("Deleted: 2").waitFor();
  await getButton(page, "Restore upper").focus();
  dsh.runCommand("dsh-gc", "--prune", "0s");
  await page.getByText("Deleted: 2").waitFor({ state: "detached" });
  assert.equal(await page.getByRole("button", { name: /^(Trash|Restore|Undo)/ }).count(), 0);
  await page.keyboard.press("ArrowDown");
  assert.equal(await readFocusedLabel(page), "Delete one");

  await dsh.withCommandHook("dsh-rm-subagent", "exit 1", async () => {
    await deleteSubagent(page, "one");
    await page.getByRole("alert").getByText("That failed").waitFor();
  });
  await getButton(page, "Delete one").focus();
  dsh.runCommand("dsh-rm-subagent", sessionId, oneId);
  await getButton(page, "Delete one").waitFor({ state: "detached" });
  assert.equal(await page.getByRole("alert").count(), 0);
  assert.equal(await readFocusedLabel(page), "Delete two");
  await page.close();
});

test("a long list and its trash fit the window, and rows with one label differ", async () => {
  const parallelStep = `!tool ${Array(6).fill(formatSubagentStep("twin").slice("!tool ".length)).join(" && ")}`;
  const sessionId = await createSessionWithSteps("crowded", [parallelStep]);
  await dsh.sendPrompt(sessionId, `more\n${parallelStep}`);
  await dsh.waitUntilIdle(sessionId);
  const childIds = dsh.runCommand("dsh-find-catalog", sessionId).map((row) => row.childId);
  dsh.runCommand("dsh-rm-subagent", sessionId, ...childIds.slice(6));
  const page = await dsh.openSessionPage("crowded");
  await page.setViewportSize({ width: 320, height: 400 });
  await getButton(page, "Clean up subagents").click();
  await getButton(page, "Trash (6)").click();
  const panel = page.getByRole("dialog");
  const { x, y, width, height } = await panel.boundingBox();
  assert.ok(x >= 0 && y >= 0 && x + width <= 320 && y + height <= 400);
  assert.equal(new Set(await panel.locator("li .plumbing-label").allInnerTexts()).size, 12);
  for (let count = await panel.getByRole("button").count(); count > 0; count--) {
    await page.keyboard.press("ArrowDown");
    assert.ok(await isUncovered(page.locator(":focus")));
  }
  await panel.getByRole("button").first().focus();
  await panel
    .locator("ul")
    .first()
    .evaluate((list) => list.scrollTo(0, list.scrollHeight));
  await page.keyboard.press("Enter");
  assert.ok(await isUncovered(getButton(page, "Delete")));
  await page.close();
});

test("a deleted subagent is explained in the side pane and after a reload, and returns with its title", async () => {
  const sessionId = await createSessionWithSteps("explained", [
    formatSubagentStep("only"),
    formatSubagentStep("other"),
  ]);
  const childId = dsh.findChildId(sessionId, "only");
  const page = await dsh.openSessionPage("explained", { viewport: { width: 1400, height: 800 } });
  const notice = page.getByRole("alert").getByText("was deleted");
  const readEntryLabel = async () => {
    await page.mouse.move(0, 0);
    await getDropdown(page).hover();
    return page
      .getByRole("treeitem", { name: /^only/ })
      .getAttribute("aria-label", { timeout: 1000 });
  };
  const expectedLabel = await waitUntil(async () => {
    const label = await readEntryLabel();
    assert.match(label, /PROMPT.* tok/);
    return label;
  });
  await getButton(page, "Open only in sidebar").click();
  await page.locator("[data-sidebar-chat]").getByText("ANSWER PROMPT work").waitFor();
  dsh.runCommand("dsh-rm-subagent", sessionId, childId);
  await page.locator("[data-sidebar-chat]").getByText("was deleted").waitFor();
  assert.ok(await isUncovered(notice));
  await page.reload();
  await notice.waitFor();
  dsh.runCommand("dsh-restore", "--last");
  await notice.waitFor({ state: "detached" });
  await waitUntil(async () => assert.equal(await readEntryLabel(), expectedLabel));

  await getDropdownEntry(page, "only").click();
  await page.setViewportSize({ width: 700, height: 600 });
  dsh.runCommand("dsh-rm-subagent", sessionId, childId);
  await notice.waitFor();
  assert.equal(await page.locator("header").getByText("was deleted").count(), 0);
  await page.reload();
  await notice.waitFor();
  dsh.runCommand("dsh-restore", "--last");
  await getAnswer(page, "work").waitFor();
  await page.close();
});
