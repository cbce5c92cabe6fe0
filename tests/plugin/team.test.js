// Deleting and restoring a member of a DSH Team.

import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";

import { Dsh, formatToolStep } from "./harness.js";

test("a Team member with a task and messages can be deleted from the roster and restored", async (t) => {
  const dsh = await Dsh.startWithPlugin(undefined, {}, (instance) => {
    const manifestPath = path.join(instance.home, "profiles/web/package.json");
    const profile = JSON.parse(fs.readFileSync(manifestPath));
    profile.dsh.profile.bundles.push("@deepseek-ai/dsh-experimental-agent-team-profile");
    fs.writeFileSync(manifestPath, JSON.stringify(profile));
    instance.runCommand("dsh-setup", "plugin", "--profile", "web");
  });
  t.after(() => dsh.close());
  const sessionId = await dsh.createSession("team");
  let callCount = 0;
  const callTool = async (name, input = {}) => {
    await dsh.sendPrompt(sessionId, `call-${(callCount += 1)}.\n${formatToolStep(name, input)}`);
    await dsh.waitUntilIdle(sessionId);
    const { isError, content } = dsh
      .runCommand("dsh-cat-log", sessionId, "--type", "tool/result")
      .at(-1).data.message;
    assert.ok(!isError, content[0].text);
    return content[0].text;
  };
  const spawnTeammate = (name) =>
    callTool("spawn_teammate", { name, description: name, prompt: "PROMPT work" });

  await spawnTeammate("anna");
  await callTool("send_message", { target: "anna", message: "PROMPT more" });
  await callTool("team_task_create", { subject: "chore", description: "do it" });
  await callTool("team_task_update", {
    task_id: "task-1",
    expected_revision: 1,
    action: "reassign",
    owner: "anna",
  });
  const [{ childId }] = dsh.runCommand("dsh-find-catalog", sessionId);
  assert.equal(dsh.runCommand("dsh-rm-subagent", sessionId, childId)[0].teamMember, true);
  assert.doesNotMatch(await callTool("list_agents"), /anna/);
  assert.match(await callTool("team_task_list"), /chore/);
  await spawnTeammate("bert");

  await dsh.restartAndValidate();
  assert.doesNotMatch(await callTool("list_agents"), /anna/);
  dsh.runCommand("dsh-restore", sessionId, "--child", childId);
  assert.match(await callTool("list_agents"), /anna.*bert/s);
  await callTool("send_message", { target: "anna", message: "PROMPT again" });
});
