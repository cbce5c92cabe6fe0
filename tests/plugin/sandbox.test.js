// The commands in the agent's shell, inside DSH's sandbox. Requires bubblewrap.

import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";

import { BIN_DIRECTORY, Dsh, formatSubagentStep, formatToolStep } from "./harness.js";

test("a sandboxed agent can read its session but cannot edit another", async (context) => {
  // The sandbox mounts a private /tmp, which would hide a home or a checkout in the host's /tmp.
  const dsh = await Dsh.startWithPlugin("/var/tmp/dsh-", {
    DSH_TEST_PERMISSIONS: "workspace-write",
  });
  for (const name of ["dsh-cat-log", "dsh-find-catalog", "dsh-tombstone"]) {
    fs.copyFileSync(path.join(BIN_DIRECTORY, name), path.join(dsh.projectDirectory, name));
  }
  context.after(() => dsh.close());
  const [agentSessionId, otherSessionId] = [
    await dsh.createSession("own"),
    await dsh.createSession("other"),
  ];
  await dsh.sendPrompt(otherSessionId, "kept");
  await dsh.sendPrompt(agentSessionId, "remembered");

  const command = `./dsh-cat-log @ -t 1 --text; ./dsh-tombstone ${otherSessionId} -t 1; echo exit $?`;
  await dsh.sendPrompt(
    agentSessionId,
    `look\n${formatToolStep("bash", { command, description: "run" })}`,
  );
  const [, result] = dsh.runCommand("dsh-cat-log", agentSessionId, "--type", "tool/result");
  const { text } = result.data.message.content[0];
  for (const pattern of [/ANSWER PROMPT remembered/, /exit 1/, /Read-only file system/]) {
    assert.match(text, pattern);
  }
  assert.deepEqual(dsh.readTurnStates(otherSessionId), ["visible"]);

  // The sandbox has its own PID namespace, so /proc/locks omits the locks of outside processes.
  const listStep = formatToolStep("bash", { command: "./dsh-find-catalog @", description: "list" });
  await dsh.sendPrompt(agentSessionId, `delegate\n${formatSubagentStep("slow", "wait\n!hang")}`);
  await dsh.waitUntilIdle(agentSessionId, 1);
  await dsh.sendPrompt(agentSessionId, `ask\n${listStep}`);
  const listResult = dsh.runCommand("dsh-cat-log", agentSessionId, "--type", "tool/result").at(-1);
  assert.match(listResult.data.message.content[0].text, /"running":true/);
});
