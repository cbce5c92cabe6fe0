// The turn footer: its controls, messages and scroll position.

import assert from "node:assert/strict";
import fs from "node:fs";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import {
  getAnswer,
  getButton,
  getComposer,
  getEnabledButton,
  hideTurn,
  isUncovered,
} from "./controls.js";
import { buildNumberedPrompts, Dsh, formatToolStep, waitUntil } from "./harness.js";

let dsh;
before(async () => (dsh = await Dsh.startWithCommandWrappers()));
after(() => dsh.close());

const listHiddenTurns = (sessionId) =>
  dsh.readTurnStates(sessionId).flatMap((state, index) => (state === "hidden" ? [index + 1] : []));

test("hiding a range confirms the turn count, renders one footer and runs dsh-turns once", async () => {
  const sessionId = await dsh.createSessionWithPrompts("long", buildNumberedPrompts(30));
  const page = await dsh.openSessionPage("long");
  await hideTurn(page, 8, "From here on");
  const readCount = await dsh.countCommandCalls("dsh-turns", async () => {
    await getEnabledButton(page, "Hide 23 turns?").click();
    await page.getByText("Turns 8–30 are hidden").waitFor();
  });
  assert.deepEqual([readCount, await getButton(page, "Undo").count()], [1, 1]);
  const clickUndo = () =>
    getButton(page, "Undo")
      .click()
      .then(() => getAnswer(page, "word-30.").waitFor());
  assert.equal(await dsh.countCommandCalls("dsh-turns", clickUndo), 1);
  assert.ok(dsh.readTurnStates(sessionId).every((state) => state === "visible"));
  await page.close();
});

test("the rail and Load earlier pass over hidden turns, and preview none of their text", async () => {
  const sessionId = await dsh.createSession("paged");
  // A page of history has 50 messages, which are two of these turns.
  const toolSteps = `\n${formatToolStep("job_list", {})}`.repeat(24);
  const prompts = buildNumberedPrompts(7).map((prompt, index) =>
    index >= 2 && index < 6 ? prompt + toolSteps : `${prompt}\n!say 3000`,
  );
  for (const prompt of prompts) await dsh.sendPrompt(sessionId, prompt);
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "3-6");
  const page = await dsh.openSessionPage("paged", { viewport: { width: 1400, height: 600 } });
  const hiddenLine = page.getByText("Turns 3–6 are hidden");
  await hiddenLine.waitFor();
  const getMark = (turn) => page.getByRole("button", { name: new RegExp(`ump to turn ${turn}$`) });
  const preview = page.getByRole("navigation", { name: "Turn navigation" }).getByRole("tooltip");
  for (const turn of [3, 6]) {
    await getMark(turn).hover();
    const caption = await preview.evaluate(
      (element) => getComputedStyle(element, "::before").content,
    );
    assert.deepEqual(
      [await preview.innerText(), caption],
      ["", `"Turn ${turn} is hidden from the model"`],
    );
  }
  await getMark(2).hover();
  assert.match(await preview.innerText(), /word-2/);

  assert.equal(await getButton(page, "Hide turn 2 from the model").count(), 0);
  await getButton(page, "Load earlier").click();
  await getButton(page, "Hide turn 2 from the model").waitFor();
  for (const turn of [1, 7]) {
    await getMark(turn).click();
    await getButton(page, `Hide turn ${turn} from the model`).scrollIntoViewIfNeeded();
    await waitUntil(async () => assert.equal(await isUncovered(hiddenLine), false));
    await getMark(4).click();
    await waitUntil(async () => assert.ok(await isUncovered(hiddenLine)));
  }
  await page.close();
});

test("Undo reverts only the latest hide, and an expanded range restores one turn", async () => {
  const sessionId = await dsh.createSessionWithPrompts("separate", buildNumberedPrompts(7));
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "2-3");
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "5");
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "6");
  const page = await dsh.openSessionPage("separate");
  await hideTurn(page, 4);
  await page.getByText("Turns 2–6 are hidden").waitFor();
  await getEnabledButton(page, "Undo").click();
  await getAnswer(page, "word-4.").waitFor();
  assert.deepEqual(listHiddenTurns(sessionId), [2, 3, 5, 6]);

  // The latest hide of this range is not the latest of the session.
  await getEnabledButton(page, "Undo").first().click();
  await getAnswer(page, "word-2.").waitFor();
  assert.deepEqual(listHiddenTurns(sessionId), [5, 6]);

  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "1,3-4");
  await page.getByText("Turns 3–6 are hidden").waitFor();
  await getButton(page, "Show turns").click();
  await page.getByRole("listitem").getByText("PROMPT word-5.").waitFor();
  await getButton(page, "Restore turn 5").click();
  await getAnswer(page, "word-5.").waitFor();
  assert.deepEqual(listHiddenTurns(sessionId), [1, 3, 4, 6]);

  // An undo leaves what its operation hid in another range.
  await getEnabledButton(page, "Undo").nth(1).click();
  await getAnswer(page, "word-3.").waitFor();
  assert.deepEqual(listHiddenTurns(sessionId), [1, 6]);
  await page.close();
});

test("a finished hide leaves the focus and the draft in the composer", async () => {
  const sessionId = await dsh.createSessionWithPrompts("drafting", buildNumberedPrompts(3));
  const page = await dsh.openSessionPage("drafting");
  await dsh.withCommandHook("dsh-tombstone", "sleep 1", async () => {
    await getButton(page, "Hide turn 1 from the model").focus();
    for (const key of ["Enter", "Tab", "Enter"]) await page.keyboard.press(key);
    await getComposer(page).click();
    await page.keyboard.type("one");
    await page.getByText("Turn 1 is hidden").waitFor();
  });
  await page.keyboard.type(" two");
  await hideTurn(page, 3);
  await page.getByText("Turn 3 is hidden").waitFor();
  await page.keyboard.type(" three");
  assert.equal(await getComposer(page).innerText(), "one two three");
  assert.deepEqual(listHiddenTurns(sessionId), [1, 3]);
  await page.close();
});

test("a tab that missed a restore is updated when it reconnects", async () => {
  const sessionId = await dsh.createSessionWithPrompts("reconnecting", buildNumberedPrompts(2));
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "1");
  const sockets = [];
  let isOffline = false;
  const beforeLoad = (page) =>
    page.routeWebSocket(/./, (socket) =>
      isOffline ? socket.close() : void sockets.push(socket, socket.connectToServer()),
    );
  const page = await dsh.openSessionPage("reconnecting", { beforeLoad });
  await page.getByText("Turn 1 is hidden").waitFor();
  isOffline = true;
  await Promise.all(sockets.map((socket) => socket.close()));
  dsh.runCommand("dsh-restore", sessionId, "--last");
  await sleep(500);
  assert.ok(await page.getByText("Turn 1 is hidden").isVisible());
  isOffline = false;
  await getAnswer(page, "word-1.").waitFor();
  await page.close();
});

test("the choices stay open under the pointer, and below the header at 320 px", async () => {
  const step = formatToolStep("bash", { command: "seq 500", description: "count" });
  await dsh.createSessionWithPrompts("narrow", [`word-1.\n${step}`, "word-2."]);
  const page = await dsh.openSessionPage("narrow");
  await page.setViewportSize({ width: 320, height: 600 });
  const hideButton = getButton(page, "Hide turn 1 from the model");
  // This height puts the footer directly below the header, while DSH follows the end of the chat.
  await waitUntil(async () => {
    const [footerBox, chatBox] = [
      await hideButton.boundingBox(),
      await page.locator("[data-conversation-scroll]").boundingBox(),
    ];
    const gap = Math.round(footerBox.y - chatBox.y);
    await page.setViewportSize({ width: 320, height: page.viewportSize().height - gap + 2 });
    assert.equal(gap, 2);
  });
  await getComposer(page).focus();
  await hideButton.click();
  const choices = page.locator(".plumbing-danger");
  await sleep(500);
  assert.deepEqual(await Promise.all((await choices.all()).map(isUncovered)), [true, true, true]);
  await choices.first().hover();
  await sleep(4500);
  assert.equal(await choices.count(), 3);
  await page.mouse.move(0, 0);
  await choices.first().waitFor({ state: "detached" });
  await page.close();
});

test("hiding and restoring a long turn keep its footer in the viewport", async () => {
  await dsh.createSessionWithPrompts("tall", buildNumberedPrompts(3, "\n!say 9000"));
  const page = await dsh.openSessionPage("tall");
  const isInView = async (footer) => {
    await footer.waitFor();
    await sleep(1000);
    const { y } = await footer.boundingBox();
    return y > 0 && y < page.viewportSize().height;
  };
  await hideTurn(page, 2);
  assert.ok(await isInView(page.getByText("Turn 2 is hidden")));
  await getButton(page, "Undo").click();
  assert.ok(await isInView(getButton(page, "Hide turn 2 from the model")));
  await page.close();
});

test("a summarized turn shows what the model sees, and offers only edits that succeed", async () => {
  const step = formatToolStep("bash", { command: "seq 500", description: "count" });
  const sessionId = await dsh.createSessionWithPrompts(
    "compacted",
    buildNumberedPrompts(4, `\n${step}\n!say 3000`),
  );
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "2");
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "3", "--work");
  await dsh.runSlashCommand(sessionId, "/compact");
  await waitUntil(() => assert.equal(dsh.readTurnStates(sessionId)[0], "compacted"));
  await dsh.sendPrompt(sessionId, "later");
  const page = await dsh.openSessionPage("compacted");
  await getButton(page, "Hide turn 5 from the model").waitFor();
  await page.getByText("Turn 1 · Now part of a summary", { exact: true }).waitFor();
  await page.getByText(/^Turn 2 is hidden.*there is no undo/).waitFor();
  await page.getByText("Turn 3 · Now part of a summary · Tool calls hidden: 1").waitFor();
  await page
    .getByText(/^Turn 4 · \d+ tokens · Partly summarized; the model still sees the answer$/)
    .waitFor();
  assert.equal(await getButton(page, "Undo").count(), 0);

  for (const turn of [3, 4]) {
    await page.keyboard.press("Escape");
    await getButton(page, `Hide turn ${turn} from the model`).press("Enter");
    assert.deepEqual(await page.locator(".plumbing-danger").allInnerTexts(), ["With its summary"]);
  }
  await getButton(page, "With its summary").click();
  await page
    .getByRole("button", { name: /^Hide turns 1.*4 and their summary/, disabled: false })
    .click();
  await getAnswer(page, "word-4.").waitFor({ state: "hidden" });
  await dsh.sendPrompt(sessionId, "without");
  assert.doesNotMatch(JSON.stringify(await dsh.readLastRequest()), /word-4|SUMMARY/);
  await getEnabledButton(page, "Undo").last().click();
  await getAnswer(page, "word-4.").waitFor();
  assert.equal(await page.getByRole("alert").count(), 0);
  await page.close();
});

test("a fork inherits hidden turns, and sends no model request until it has", async () => {
  const sessionId = await dsh.createSessionWithPrompts("branching", buildNumberedPrompts(4));
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "2");
  const listSessionIds = () => dsh.runCommand("dsh-ls-sessions").map((record) => record.session);
  const createFork = async () => {
    const page = await dsh.openSessionPage("branching");
    await page.getByText("Turn 2 is hidden").waitFor();
    await getAnswer(page, "word-4.").hover();
    const initialIds = listSessionIds();
    await getButton(page, "Branch into a new conversation").last().click();
    // The log exists before DSH has finished creating the fork. The page numbers its title then.
    await page
      .getByRole("treeitem")
      .filter({ hasText: /branching \(\d\)/ })
      .waitFor();
    await waitUntil(() => assert.equal(listSessionIds().length, initialIds.length + 1));
    return { page, forkId: listSessionIds().find((id) => !initialIds.includes(id)) };
  };
  const { page, forkId } = await createFork();
  await dsh.sendPrompt(forkId, "in the branch");
  assert.deepEqual(
    [...new Set(JSON.stringify(await dsh.readLastRequest()).match(/word-\d/g))],
    ["word-1", "word-3", "word-4"],
  );
  assert.equal(await page.getByRole("alert").count(), 0);
  await dsh.callRpc("session/rename", { sessionId: forkId, title: "first fork" });
  await page.close();

  let failedForkId;
  await dsh.withCommandHook("dsh-tombstone", "exit 1", async () => {
    const { page: failedPage, forkId } = await createFork();
    failedForkId = forkId;
    await failedPage.getByRole("alert").getByText("its model requests are blocked").waitFor();
    await failedPage.close();
    await dsh.stopHost();
    await dsh.startHost();
    await dsh.enqueuePrompt(forkId, "blocked");
    await waitUntil(() => assert.equal(dsh.runCommand("dsh-turns", forkId)[4].end, "error"));
    assert.deepEqual(await dsh.readLastRequest(), []);
  });
  await dsh.sendPrompt(failedForkId, "retried");
  assert.deepEqual(
    [...new Set(JSON.stringify(await dsh.readLastRequest()).match(/word-\d/g))],
    ["word-1", "word-3", "word-4"],
  );
});

test("errors are localized and contain no flag or seq", async () => {
  await dsh.createSessionWithPrompts("refusing", buildNumberedPrompts(2));
  const page = await dsh.openSessionPage("refusing", { locale: "zh-CN" });
  const errorJson = JSON.stringify({ cause: "refused", message: "seq 7 needs --with-summary" });
  await dsh.withCommandHook("dsh-tombstone", `echo '${errorJson}' >&2; exit 1`, async () => {
    await getButton(page, "对模型隐藏第 1 轮").click();
    await getButton(page, "仅本轮").click();
    assert.equal(await page.getByRole("alert").innerText(), "当前会话无法执行此操作");
  });
  await page.close();
});

test("the page reports missing commands and a removed plugin", async () => {
  const page = await dsh.openSessionPage("refusing");
  await getButton(page, "Hide turn 1 from the model").waitFor();
  fs.renameSync(dsh.wrapperDirectory, `${dsh.wrapperDirectory}.missing`);
  await hideTurn(page, 1);
  await page.getByRole("alert").getByText("commands are missing; reinstall them").waitFor();
  fs.renameSync(`${dsh.wrapperDirectory}.missing`, dsh.wrapperDirectory);

  // DSH responds with an empty 405 on a route that has no handler.
  await page.route("**/dsh-turn-eraser", (route) => route.fulfill({ status: 405, body: "" }));
  await hideTurn(page, 2);
  await page.getByRole("alert").getByText("the plugin was removed").waitFor();
  await page.close();
});
