// Times the page's requests on the session `big` of the home in argv[2]. The baseline is the time
// that DSH takes to open that session.

import fs from "node:fs";
import path from "node:path";

import { Dsh } from "../plugin/harness.js";

const ROUND_COUNT = 5;

async function measureDurationMs(action) {
  const startMs = performance.now();
  await action();
  return performance.now() - startMs;
}

const dsh = await Dsh.startWithPlugin();
try {
  await dsh.stopHost();
  const [sourceDirectory, targetDirectory] = [process.argv[2], dsh.home].map((home) =>
    path.join(home, "sessions"),
  );
  fs.cpSync(sourceDirectory, targetDirectory, { recursive: true });
  await dsh.startHost();
  const sessionId = "big";
  const openMs = await measureDurationMs(() =>
    dsh.callRpc("session/rename", { sessionId, title: "big" }),
  );

  const target = { turn: dsh.readTurnStates(sessionId).length - 1 };
  const samplesByAction = { states: [], delete: [], restore: [] };
  for (let round = 0; round < ROUND_COUNT; round++) {
    for (const [action, samplesMs] of Object.entries(samplesByAction)) {
      const sendRequest = async () => {
        const { ok, error } = await dsh.fetchJson("/dsh-turn-eraser", {
          action,
          sessionId,
          target,
        });
        if (!ok) throw new Error(error.message);
      };
      samplesMs.push(await measureDurationMs(sendRequest));
    }
  }
  for (const [action, samplesMs] of Object.entries(samplesByAction)) {
    const medianMs = samplesMs.sort((left, right) => left - right)[ROUND_COUNT >> 1];
    const cells = [medianMs.toFixed(1).padStart(8), openMs.toFixed(1).padStart(8)];
    console.log(
      ...cells,
      (medianMs / openMs).toFixed(2).padStart(6),
      "DSH's open".padEnd(23),
      action,
    );
  }
} finally {
  await dsh.close();
}
