// The model tools, the HTTP routes and the deletion queue.

import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { after, before, test } from "node:test";

import { Dsh, formatSubagentStep, formatToolStep, waitUntil } from "./harness.js";

const TURN_ROUTE = "/dsh-turn-eraser";
const SUBAGENT_ROUTE = "/dsh-plugin-subagent-delete";

let dsh, callerId, otherId;
before(async () => {
  dsh = await Dsh.startWithPlugin();
  [callerId, otherId] = [await dsh.createSession("mine"), await dsh.createSession("other")];
  await dsh.sendPrompt(
    callerId,
    `start\n${formatSubagentStep("done")}\n${formatSubagentStep("slow", "wait\n!hang")}`,
  );
  await dsh.sendPrompt(
    otherId,
    `start\n${["a", "b", "c", "d"].map((label) => formatSubagentStep(label)).join("\n")}`,
  );
  await dsh.waitUntilIdle(callerId, 1);
  await dsh.waitUntilIdle(otherId);
});
after(() => dsh.close());

let callCount = 0;
async function callModelTool(name, input) {
  const prompt = `call-${(callCount += 1)}`;
  await dsh.sendPrompt(callerId, `${prompt}\n${formatToolStep(name, input)}`);
  const [{ turn }] = dsh.runCommand("dsh-turns", callerId, "--grep", prompt);
  const [, result] = dsh.runCommand(
    "dsh-cat-log",
    callerId,
    "--turn",
    `${turn}`,
    "--type",
    "tool/result",
  );
  const { isError, content } = result.data.message;
  return isError ? { error: content[0].text } : JSON.parse(content[0].text);
}

test("the model can list, release and delete only its own subagents", async () => {
  const [doneChildId, slowChildId] = ["done", "slow"].map((label) =>
    dsh.findChildId(callerId, label),
  );
  assert.deepEqual(await callModelTool("list_subagents", { activity: "running" }), [
    {
      kind: "child",
      id: slowChildId,
      parentId: callerId,
      depth: 1,
      activity: "running",
      mode: "continuable",
      label: "slow",
      hasChildren: false,
      present: true,
    },
  ]);
  for (const name of ["delete_subagent", "release_subagent"]) {
    const { error } = await callModelTool(name, { subagent_id: dsh.findChildId(otherId, "a") });
    assert.match(error, /not a descendant of this session. list_subagents/);
  }
  assert.match(
    (await callModelTool("delete_subagent", { subagent_id: "--all-children" })).error,
    /matches no subagent/,
  );

  assert.deepEqual(await callModelTool("release_subagent", { subagent_id: slowChildId }), {
    parent_session_id: callerId,
    released: [slowChildId],
  });
  await dsh.waitUntilIdle(callerId);
  assert.deepEqual(await callModelTool("delete_subagent", { subagent_id: doneChildId }), {
    parent_session_id: callerId,
    deleted: [doneChildId],
    already_absent: [],
  });
  assert.deepEqual(dsh.readChildLabels(callerId), ["slow"]);
  assert.deepEqual(dsh.readChildLabels(otherId), ["a", "b", "c", "d"]);
});

test("every route returns 401 without the login cookie", async () => {
  const postRoutes = ["delete", "release", "cleanup", "scrub"].map(
    (name) => `${SUBAGENT_ROUTE}/${name}`,
  );
  const body = {
    sessionId: otherId,
    parentSessionId: otherId,
    action: "delete",
    target: { turn: 1 },
  };
  for (const route of [TURN_ROUTE, ...postRoutes])
    assert.equal((await dsh.fetchJson(route, body, "")).status, 401);
  const listResponse = await dsh.fetchJson(
    `${SUBAGENT_ROUTE}/list?parentSessionId=${otherId}`,
    undefined,
    "",
  );
  assert.equal(listResponse.status, 401);
  assert.equal(dsh.readTurnStates(otherId)[0], "visible");
});

test("the turn route accepts dsh-turn-eraser's requests", async () => {
  const sessionId = await dsh.createSession("turns");
  for (const word of ["alpha", "bravo", "charlie", "delta"]) await dsh.sendPrompt(sessionId, word);
  const requestTurnAction = (action, target, id = sessionId) =>
    dsh.fetchJson(TURN_ROUTE, { action, sessionId: id, target });
  const readAssistantEvent = (turn) =>
    dsh.runCommand("dsh-cat-log", sessionId, "-t", turn, "--type", "assistant/*")[1];

  const { value } = await requestTurnAction("delete", { seq: readAssistantEvent("1").seq });
  const [{ seq, removed }] = dsh.runCommand("dsh-trace", sessionId);
  assert.deepEqual(value, { action: "delete", seq, turn: 1, removed });
  assert.equal(
    (await requestTurnAction("truncate", { messageId: readAssistantEvent("3").data.message.id }))
      .value.turn,
    3,
  );
  assert.deepEqual((await requestTurnAction("hidden")).value, { turns: [1, 3, 4] });

  for (const [response, status, code] of [
    [await requestTurnAction("delete", { turn: 9 }), 409, "TARGET_NOT_FOUND"],
    [
      await requestTurnAction("delete", { turn: 2 }, sessionId.slice(0, -1)),
      409,
      "TARGET_NOT_FOUND",
    ],
    [await requestTurnAction("delete", { turn: 2 }, "../x; $(id)"), 409, "TARGET_NOT_FOUND"],
    [await requestTurnAction("delete", { turn: "2-" }), 400, "INVALID_REQUEST"],
    [await requestTurnAction("constructor", { turn: 2 }), 400, "INVALID_REQUEST"],
    [
      await requestTurnAction("delete", { turn: 2, padding: "x".repeat(70_000) }),
      400,
      "INVALID_REQUEST",
    ],
    [await dsh.fetchJson(TURN_ROUTE, "{"), 400, "INVALID_REQUEST"],
    [await dsh.fetchJson(TURN_ROUTE), 405, "INVALID_REQUEST"],
  ]) {
    assert.deepEqual([response.status, response.ok, response.error.code], [status, false, code]);
  }
  assert.equal(dsh.readTurnStates(sessionId)[1], "visible");
});

test("the subagent routes accept dsh-plugin-subagent-clean's requests", async () => {
  const [firstChildId, secondChildId] = ["a", "b"].map((label) => dsh.findChildId(otherId, label));
  const postSubagentAction = (name, body) => dsh.fetchJson(`${SUBAGENT_ROUTE}/${name}`, body);
  const successFields = { status: 200, ok: true };
  const { subagents } = await dsh.fetchJson(`${SUBAGENT_ROUTE}/list?parentSessionId=${otherId}`);
  assert.deepEqual(
    subagents.map((child) => child.label),
    ["a", "b", "c", "d"],
  );
  assert.equal(
    (await postSubagentAction("delete", { parentSessionId: callerId, subagentId: firstChildId }))
      .status,
    403,
  );
  assert.equal((await postSubagentAction("delete", { parentSessionId: otherId })).status, 400);

  const selection = { parentSessionId: otherId, subagentId: firstChildId };
  assert.deepEqual(await postSubagentAction("release", selection), {
    ...successFields,
    released: [],
  });
  assert.deepEqual(await postSubagentAction("delete", selection), {
    ...successFields,
    deleted: [firstChildId],
  });
  const [{ log }] = dsh.runCommand("dsh-turns", secondChildId);
  fs.rmSync(path.dirname(log), { recursive: true });
  assert.deepEqual(await postSubagentAction("scrub", { parentSessionId: otherId }), {
    ...successFields,
    removed: 1,
    queued: 0,
  });
  const ids = [dsh.findChildId(callerId, "slow")];
  assert.deepEqual(await postSubagentAction("cleanup", { sessionId: callerId }), {
    ...successFields,
    deleted: 1,
    ids,
    queued: 0,
  });
});

test("the deletion queue is processed when DSH starts", async () => {
  const queuePath = path.join(dsh.home, "plugin-subagent-delete-pending.json");
  await dsh.stopHost();
  fs.writeFileSync(queuePath, JSON.stringify({ [otherId]: [dsh.findChildId(otherId, "c")] }));
  await dsh.startHost();
  await waitUntil(() => assert.deepEqual(JSON.parse(fs.readFileSync(queuePath)), {}));
  assert.deepEqual(dsh.readChildLabels(otherId), ["d"]);
  await dsh.restartAndValidate();
});
