// .ci/run runs this for each Cargo installation, whose `bin` directory is in DSH_TEST_BIN.

import assert from "node:assert/strict";
import { test } from "node:test";

import { Dsh } from "./harness.js";

test("the installed commands and their plugin hide a turn of an open session", async (t) => {
  const dsh = await Dsh.startWithPlugin();
  t.after(() => dsh.close());
  const sessionId = await dsh.createSession("installed");
  await dsh.sendPrompt(sessionId, "alpha");
  assert.equal(dsh.readSessionRecord(sessionId).busy, true);
  dsh.runCommand("dsh-tombstone", sessionId, "--turn", "1");
  assert.deepEqual(dsh.readTurnStates(sessionId), ["hidden"]);
});
