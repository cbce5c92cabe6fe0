// `node screenshot.js DIRECTORY` saves screenshots of the turn controls and the context panel, one
// for each entry of `VARIANTS`.

import { execFileSync } from "node:child_process";
import path from "node:path";

import { BIN_DIRECTORY, Dsh } from "./harness.js";

const SESSION_ID = "session-3f59c2e1";
const VARIANTS = [
  {
    locale: "en-US",
    colorScheme: "light",
    menuLabel: "Free context",
  },
  {
    locale: "zh-CN",
    colorScheme: "dark",
    menuLabel: "释放上下文",
  },
];

/**
 * Appends a fifth turn to the sample session, so that turn 3 is not among the last two. It has a
 * context window and a token count, without which DSH shows no meter.
 */
function appendMeteredTurn(dsh) {
  const [header, ...events] = dsh.runCommand("dsh-cat-log", SESSION_ID);
  const lastTurn = events.slice(events.findLastIndex(({ type }) => type === "turn/start") - 1);
  const newTurn = JSON.parse(
    JSON.stringify(lastTurn)
      .replaceAll('"turn":4', '"turn":5')
      .replaceAll('"id":"m', '"id":"copy')
      .replaceAll("Why does the build fail?", "Then fix the first warning")
      .replaceAll("The log is too long for me to tell.", "It is an unused import in cart.ts."),
  );
  const replyIndex = newTurn.findIndex(({ type }) => type === "assistant/message");
  newTurn[replyIndex].data.usage = { inputTokens: 54_000, outputTokens: 10 };
  const data = { provider: "deepseek-official", model: "deepseek-v4-flash", contextWindow: 60_000 };
  newTurn.splice(replyIndex, 0, { type: "request/context", time: newTurn[0].time, data });
  for (const event of newTurn) events.push({ ...event, seq: events.length });
  const input = [header, ...events].map((record) => `${JSON.stringify(record)}\n`).join("");
  const commandPath = path.join(BIN_DIRECTORY, "dsh-write-log");
  execFileSync(commandPath, ["--force", SESSION_ID], { env: dsh.env, input });
}

const dsh = await Dsh.startWithPlugin();
try {
  await dsh.callRpc("workspace/create", { path: dsh.projectDirectory });
  await dsh.stopHost();
  const sampleDirectory = path.join(
    import.meta.dirname,
    "../sample/sessions/--srv-shop--",
    SESSION_ID,
  );
  dsh.runCommand("dsh-mv-session", sampleDirectory, dsh.projectDirectory);
  appendMeteredTurn(dsh);
  dsh.runCommand("dsh-tombstone", SESSION_ID, "--turn", "4");
  await dsh.startHost();
  for (const { menuLabel, ...pageOptions } of VARIANTS) {
    const viewport = { width: 1100, height: 760 };
    const page = await dsh.openSessionPage("Add a checkout page", { ...pageOptions, viewport });
    await page.locator(".plumbing-hidden").first().waitFor();
    await page.getByRole("button", { name: menuLabel }).click();
    await page.getByRole("dialog").getByText("→").waitFor();
    await page.screenshot({ path: path.join(process.argv[2], `${pageOptions.locale}.png`) });
  }
} finally {
  await dsh.close();
}
