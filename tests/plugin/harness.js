// Runs DSH's web UI with the plugin on a scratch home, and drives it in headless Chromium.

import assert from "node:assert/strict";
import { execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import readline from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { chromium } from "playwright-core";

import { buildNewerPatch, patchClientScript, REMOVED_IN_NEWER_DSH } from "./as-newer.js";

export const HOST_SCRIPT = path.join(import.meta.dirname, "../host/dsh-host");
export const BIN_DIRECTORY =
  process.env.DSH_TEST_BIN ?? path.join(import.meta.dirname, "../../target/debug");

const parseJsonLines = (text) => text.split("\n").filter(Boolean).map(JSON.parse);
export const formatToolStep = (name, input) => `!tool ${name} ${JSON.stringify(input)}`;
export const buildNumberedPrompts = (count, suffix = "") =>
  Array.from({ length: count }, (_, index) => `word-${index + 1}.${suffix}`);
export const formatSubagentStep = (label, prompt = "work") =>
  formatToolStep("subagent", { description: label, prompt: `PROMPT ${prompt}` });

/** Retries `assertion` until it returns, and returns its value. Rethrows its error after 30 s. */
export async function waitUntil(assertion) {
  const deadline = Date.now() + 30_000;
  for (;;) {
    try {
      return await assertion();
    } catch (error) {
      if (Date.now() > deadline) throw error;
      await sleep(100);
    }
  }
}

export class Dsh {
  /** The rows of the patch with which the host starts. */
  patchRows = [
    { insert: [{ id: "migration-fix", name: path.join(HOST_SCRIPT, "../migration-fix.mjs") }] },
  ];

  /** With `DSH_TEST_AS_NEWER` set, the host lacks what later DSH releases lack. */
  static async startWithPlugin(
    scratchPrefix = path.join(os.tmpdir(), "dsh-"),
    env = {},
    installPlugin = null,
    extraPatchRows = [],
  ) {
    const dsh = new Dsh();
    dsh.patchRows.push(...extraPatchRows);
    dsh.scratchDirectory = fs.realpathSync(fs.mkdtempSync(scratchPrefix));
    dsh.home = path.join(dsh.scratchDirectory, "home");
    dsh.projectDirectory = path.join(dsh.scratchDirectory, "demo");
    dsh.env = {
      ...process.env,
      PATH: `${BIN_DIRECTORY}:${process.env.PATH}`,
      ...env,
      DSH_HOME: dsh.home,
    };
    for (const name of ["DSH_SESSIONS_DIR", "DSH_PLACEHOLDER"]) delete dsh.env[name];
    [dsh.home, dsh.projectDirectory].forEach((directory) => fs.mkdirSync(directory));
    // DSH creates the web profile on its first start.
    await dsh.startHost();
    await dsh.stopHost();
    if (installPlugin) installPlugin(dsh);
    else dsh.runCommand("dsh-setup", "plugin", "--profile", "web");
    if (dsh.env.DSH_TEST_AS_NEWER) {
      dsh.removalListPath = path.join(dsh.scratchDirectory, "removed-capabilities.json");
      dsh.removeCapabilities(REMOVED_IN_NEWER_DSH);
      dsh.patchRows.push(...buildNewerPatch(dsh.removalListPath));
      patchClientScript(dsh.home);
    }
    await dsh.startHost();
    return dsh;
  }

  /** Replaces the list of capabilities that the host and each new page lack. */
  removeCapabilities(names) {
    this.removedCapabilities = names;
    fs.writeFileSync(`${this.removalListPath}.tmp`, JSON.stringify(names));
    fs.renameSync(`${this.removalListPath}.tmp`, this.removalListPath);
  }

  listDisabledFeatures() {
    const { features } = this.runCommand("dsh-setup").find((host) => host.running && host.profile);
    return Object.keys(features).filter((name) => !features[name].enabled);
  }

  /**
   * Installs the plugin with wrapper scripts in `wrapperDirectory` as its commands. Each wrapper
   * logs the call and sources its hook file, if one exists, before it runs the real command.
   */
  static startWithCommandWrappers() {
    return Dsh.startWithPlugin(undefined, {}, (dsh) => {
      dsh.wrapperDirectory = path.join(dsh.scratchDirectory, "bin");
      fs.mkdirSync(dsh.wrapperDirectory);
      const commands = fs.readdirSync(BIN_DIRECTORY).filter((name) => /^dsh-[a-z-]+$/.test(name));
      for (const name of commands) {
        const script = `#!/bin/sh
          echo ${name} >> "${dsh.wrapperDirectory}/calls"
          [ -e "$0.hook" ] && . "$0.hook"
          exec "${BIN_DIRECTORY}/${name}" "$@"`;
        fs.writeFileSync(path.join(dsh.wrapperDirectory, name), script, { mode: 0o755 });
      }
      // dsh-setup configures the plugin with its own directory, so it must run from this one.
      const setupPath = path.join(dsh.wrapperDirectory, "dsh-setup");
      fs.copyFileSync(path.join(BIN_DIRECTORY, "dsh-setup"), setupPath);
      execFileSync(setupPath, ["plugin", "--profile", "web"], { env: dsh.env });
    });
  }

  /** Counts the plugin's calls of `command` during `action` and the following second. */
  async countCommandCalls(command, action) {
    const callLogPath = path.join(this.wrapperDirectory, "calls");
    await sleep(1000);
    fs.writeFileSync(callLogPath, "");
    await action();
    await sleep(1000);
    return fs
      .readFileSync(callLogPath, "utf8")
      .split("\n")
      .filter((calledCommand) => calledCommand === command).length;
  }

  /** Runs `action`, during which the wrapper of `command` first sources the shell code `script`. */
  async withCommandHook(command, script, action) {
    const hookPath = path.join(this.wrapperDirectory, `${command}.hook`);
    fs.writeFileSync(hookPath, script);
    await action().finally(() => fs.rmSync(hookPath));
  }

  async startHost() {
    const stdio = ["pipe", "pipe", "inherit"];
    const patchPath = path.join(this.scratchDirectory, "patch.yml");
    fs.writeFileSync(patchPath, JSON.stringify(this.patchRows));
    const args = ["--patch", patchPath, "web", this.home];
    this.hostProcess = spawn(HOST_SCRIPT, args, { env: this.env, stdio });
    const lineReader = readline.createInterface({ input: this.hostProcess.stdout });
    this.outputLines = lineReader[Symbol.asyncIterator]();
    this.url = JSON.parse((await this.outputLines.next()).value).url;
    this.origin = new URL(this.url).origin;
    const loginResponse = await fetch(this.url, { redirect: "manual" });
    this.cookie = loginResponse.headers.get("set-cookie").split(";")[0];
  }

  async stopHost() {
    this.hostProcess.stdin.end();
    if (this.hostProcess.exitCode === null) await once(this.hostProcess, "exit");
  }

  async close() {
    await this.browser?.close();
    await this.stopHost();
    fs.rmSync(this.scratchDirectory, { recursive: true, force: true });
  }

  spawnCommand(command, ...args) {
    const options = { env: this.env, encoding: "utf8", maxBuffer: 64 << 20 };
    return spawnSync(path.join(BIN_DIRECTORY, command), args, options);
  }

  runCommand(command, ...args) {
    const { status, stdout, stderr } = this.spawnCommand(command, ...args);
    assert.equal(status, 0, `${command}: ${stderr}${stdout}`);
    return parseJsonLines(stdout);
  }

  readSessionRecord = (sessionId) =>
    this.runCommand("dsh-ls-sessions").find((record) => record.session === sessionId);
  readTurnStates = (sessionId) => this.runCommand("dsh-turns", sessionId).map((turn) => turn.state);
  readChildLabels = (sessionId) =>
    this.runCommand("dsh-find-catalog", sessionId, "-r").map((row) => row.label);
  findChildId = (sessionId, label) =>
    this.runCommand("dsh-find-catalog", sessionId, "-r").find((row) => row.label === label).childId;

  /** Restarts DSH. Each session must pass dsh-fsck, and load with and without the plugin. */
  async restartAndValidate() {
    await this.stopHost();
    const reports = this.runCommand("dsh-fsck", "--all");
    assert.deepEqual(
      reports.flatMap((report) => report.findings),
      [],
    );
    const loadOutput = execFileSync(HOST_SCRIPT, ["load", this.home], {
      env: this.env,
      encoding: "utf8",
    });
    assert.deepEqual(
      parseJsonLines(loadOutput).map((result) => result.ok),
      reports.map(() => true),
    );
    await this.startHost();
    for (const { session } of reports)
      await this.callRpc("session/projections", { sessionId: session });
  }

  /** Returns the messages of the latest request to the model. */
  async readLastRequest() {
    this.hostProcess.stdin.write("\n");
    return JSON.parse((await this.outputLines.next()).value).context;
  }

  async fetchJson(route, body, cookie = this.cookie) {
    const headers = { cookie, "content-type": "application/json" };
    const text = typeof body === "string" ? body : JSON.stringify(body);
    const method = body ? "POST" : "GET";
    const response = await fetch(this.origin + route, { method, headers, body: text });
    return { status: response.status, ...(await response.json()) };
  }

  callRpc = (method, request) => this.callRpcWithArgs(method, { request });

  async callRpcWithArgs(method, args) {
    const body = { type: "client-request", rpcId: "test", method, payload: { args } };
    const { result } = await this.fetchJson(`/api/${method}`, body);
    assert.ok(result.ok, JSON.stringify(result));
    return result.value;
  }

  async createSession(title) {
    const { workspace } = await this.callRpc("workspace/create", { path: this.projectDirectory });
    const { sessionId } = await this.callRpc("session/create", {
      workspaceId: workspace.workspaceId,
    });
    await this.callRpc("session/rename", { sessionId, title });
    return sessionId;
  }

  async enqueuePrompt(sessionId, prompt, ...extraBlocks) {
    const content = [{ type: "text", text: `PROMPT ${prompt}` }, ...extraBlocks];
    const requestId = crypto.randomUUID();
    await this.callRpc("session/prompt", { sessionId, requestId, mode: "queue", content });
  }

  /** Waits until a turn matches the first line of `prompt` and every turn has ended. */
  async waitForAnswer(sessionId, prompt) {
    await waitUntil(() => {
      assert.ok(
        this.runCommand("dsh-turns", sessionId, "--grep", prompt.split("\n")[0]).length > 0,
      );
      assert.ok(this.runCommand("dsh-turns", sessionId).every((turn) => turn.end));
    });
  }

  /** Enqueues `prompt` and waits for its turn to end. */
  async sendPrompt(sessionId, prompt) {
    await this.enqueuePrompt(sessionId, prompt);
    await this.waitForAnswer(sessionId, prompt);
  }

  /** Creates a session and sends each of `prompts`. Returns its id. */
  async createSessionWithPrompts(title, prompts) {
    const sessionId = await this.createSession(title);
    for (const prompt of prompts) await this.sendPrompt(sessionId, prompt);
    return sessionId;
  }

  /** Runs the slash command `line`. Returns its `kind` and `text`, or undefined if it is unknown. */
  async runSlashCommand(agentId, line) {
    const args = { agentId, line, submittedAttachments: [] };
    return (await this.callRpcWithArgs("commands/execute", args))?.result;
  }

  /** Waits until `runningCount` subagents are running and the parent has been idle for 500 ms. */
  async waitUntilIdle(sessionId, runningCount = 0) {
    await waitUntil(async () => {
      assert.equal(
        this.runCommand("dsh-find-catalog", sessionId, "-r", "--running").length,
        runningCount,
      );
      const previousTurns = this.runCommand("dsh-turns", sessionId);
      await sleep(500);
      assert.ok(previousTurns.every((turn) => turn.end));
      assert.deepEqual(this.runCommand("dsh-turns", sessionId), previousTurns);
    });
  }

  /**
   * Opens the session whose title contains `title` in a new browser context. Returns the page,
   * which `beforeLoad` receives before it loads DSH.
   */
  async openSessionPage(title, { beforeLoad, ...options } = {}) {
    this.browser ??= await chromium.launch({
      executablePath:
        process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
      args: ["--disable-gpu", "--disable-quic", "--disable-background-networking"],
    });
    const viewport = { width: 1100, height: 720 };
    const page = await this.browser.newPage({ locale: "en-US", viewport, ...options });
    page.setDefaultTimeout(30_000);
    // With only a loopback interface, `navigator.onLine` is false and DSH's client never connects.
    await page.addInitScript(() => Object.defineProperty(navigator, "onLine", { get: () => true }));
    await page.addInitScript(
      (names) => (globalThis.removedCapabilities = names),
      this.removedCapabilities,
    );
    const continueButton = page.getByRole("button", { name: /^(Continue|继续)$/ });
    await page.addLocatorHandler(continueButton, () => continueButton.click());
    await beforeLoad?.(page);
    await page.goto(this.url);
    await page.getByRole("treeitem").filter({ hasText: title }).last().click();
    return page;
  }
}
