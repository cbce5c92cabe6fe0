// Installation of the npm package without a Rust toolchain.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";

import { BIN_DIRECTORY, Dsh, HOST_SCRIPT } from "./harness.js";

test("the npm package installs the plugin and the commands without cargo on PATH", async (t) => {
  const directories = process.env.PATH.split(":").filter(
    (directory) => !fs.existsSync(`${directory}/cargo`),
  );
  const PATH = [path.join(import.meta.dirname, "node_modules/.bin"), ...directories].join(":");
  let getInstalledPath;
  const dsh = await Dsh.startWithPlugin(undefined, { PATH }, ({ env, home, scratchDirectory }) => {
    const runProgram = (...argv) => execFileSync(argv[0], argv.slice(1), { env, encoding: "utf8" });
    const packScript = path.join(import.meta.dirname, "../../.ci/pack-npm.js");
    const tarballPath = runProgram("node", packScript, scratchDirectory, BIN_DIRECTORY).trim();
    runProgram(HOST_SCRIPT, "plugin", home, "add", tarballPath);
    const installArguments = ["install", "--global", "--prefix", scratchDirectory, tarballPath];
    runProgram("npx", "--yes", "npm@latest", ...installArguments);
    getInstalledPath = (command) => path.join(scratchDirectory, "bin", command);
  });
  t.after(() => dsh.close());

  const sessionId = await dsh.createSession("packaged");
  await dsh.sendPrompt(sessionId, "alpha");
  const page = await dsh.openSessionPage("packaged");
  await page.getByRole("button", { name: "Hide turn 1" }).click();
  await page.getByRole("button", { name: "This turn" }).click();
  await page.getByText("Turn 1 is hidden").waitFor();

  assert.equal(fs.readFileSync(getInstalledPath("dsh-turns")).toString("latin1", 1, 4), "ELF");
  const runInstalledCommand = (command, ...args) =>
    JSON.parse(execFileSync(getInstalledPath(command), args, { env: dsh.env }));
  assert.equal(runInstalledCommand("dsh-turns", sessionId).state, "hidden");
  assert.equal(runInstalledCommand("dsh-setup", "plugin", "--profile", "web").status, "present");

  const manualDirectory = getInstalledPath("../share/man");
  assert.equal(runInstalledCommand("dsh-setup", "man").path, manualDirectory);
  const env = { PATH: `${getInstalledPath("")}:/usr/bin:/bin` };
  const pagePath = execFileSync("man", ["-w", "dsh-erase"], { env, encoding: "utf8" });
  assert.equal(pagePath, `${manualDirectory}/man1/dsh-erase.1\n`);
});
