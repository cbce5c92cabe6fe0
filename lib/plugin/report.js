// Writes the host report, from which the commands learn DSH's version, directories and presets, and
// the plugin's features. It stays after DSH exits. dsh-log(5) specifies the file.

import fs from "node:fs";
import path from "node:path";

import { retryRename } from "./rename.js";

/** @typedef {import("./dsh.js").Context} Context */

/** The services whose start or stop changes the report. */
const REPORTED_SERVICES = [
  ...["agentPresets", "attachments", "clientModules", "schedule", "sessionController"],
  ...["sessionQuery", "spillStore", "storage", "workspaceRegistry"],
];
/** DSH registers presets and storage backends after their services have started. */
const STARTUP_DELAYS_MS = [1000, 5000];

/**
 * Returns the result of `getValue`, or undefined if a private field that it reads is missing.
 * @param {() => any} getValue
 */
function getOptional(getValue) {
  try {
    return getValue();
  } catch {
    return undefined;
  }
}

/**
 * Returns the absolute paths that DSH is configured with. One that DSH does not expose is undefined.
 * @param {Context} ctx
 * @returns {Record<string, string | undefined>}
 */
export function getDirectories(ctx) {
  const persistence = ctx.get("sessionPersistence");
  const getters = {
    sessions: () =>
      persistence.root ?? path.join(persistence.locate({ id: "any" }).path, "../../.."),
    storage: () => ctx.get("storage").backend.get("json").root,
    spill: () => ctx.get("spillStore").root,
    attachments: () => ctx.get("attachments").root,
    searchIndex: () => ctx.get("sessionQuery").config.path,
  };
  return Object.fromEntries(
    Object.entries(getters).map(([name, getPath]) => {
      const value = getOptional(getPath);
      const isPath = typeof value === "string" && value !== ":memory:";
      return [name, isPath ? path.resolve(value) : undefined];
    }),
  );
}

/** @param {string | URL} manifestPath */
const readPackageVersion = (manifestPath) =>
  JSON.parse(fs.readFileSync(manifestPath, "utf8")).version;

/** @param {number} pid */
function isProcessRunning(pid) {
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return /** @type {NodeJS.ErrnoException} */ (error).code === "EPERM";
  }
}

export class HostReporter {
  /** @type {string | undefined} the channel's socket, by which a command tests that DSH is running */
  socketPath;
  /** @type {Record<string, unknown> | undefined} */
  storedReport;
  isStopped = false;
  pluginVersion = readPackageVersion(new URL("package.json", import.meta.url));

  /**
   * @param {Context} ctx
   * @param {import("./features.js").FeatureSet} features
   */
  constructor(ctx, features) {
    this.ctx = ctx;
    this.features = features;
    this.profile = ctx.get("profileContext")?.name ?? "";
    this.directory = ctx.dshHomePath("dsh-plumbing", "reports");
  }

  /** Writes the report, and rewrites it whenever it changes. Throws if the first write fails. */
  async startReporting() {
    const { ctx, directory } = this;
    fs.mkdirSync(directory, { recursive: true, mode: 0o700 });
    await this.updateReport();
    for (const fileName of fs.readdirSync(directory)) {
      const [, profile, pid] = /^(.*)\.(\d+)\.(json|tmp)$/.exec(fileName) ?? [];
      if (profile === encodeURIComponent(this.profile) && !isProcessRunning(Number(pid))) {
        fs.rmSync(path.join(directory, fileName), { force: true });
      }
    }
    const scheduleUpdate = (delayMs = 0) => {
      const logError = (/** @type {Error} */ error) => console.error(`dsh-plumbing: ${error}`);
      setTimeout(() => this.isStopped || this.updateReport().catch(logError), delayMs).unref();
    };
    this.features.onChange = scheduleUpdate;
    STARTUP_DELAYS_MS.forEach((delayMs) => scheduleUpdate(delayMs));
    for (const service of REPORTED_SERVICES) ctx.inject([service], () => scheduleUpdate());
    ctx.on("agent/created", () => scheduleUpdate());
    ctx.effect(() => () => {
      this.isStopped = true;
      // The services are stopping, so the last report is kept instead of a new one.
      getOptional(() => this.writeReport({ ...this.storedReport, stopped: true }));
    });
  }

  async updateReport() {
    const { ctx } = this;
    /** @type {{ id: string }[] | undefined} */
    const presets = await getOptional(() => ctx.get("agentPresets").list())?.catch(() => undefined);
    const report = {
      home: ctx.dshHomePath(),
      profile: this.profile,
      pid: process.pid,
      socket: this.socketPath,
      dshVersion:
        getOptional(() => readPackageVersion(ctx.get("profileContext").installAnchor)) ??
        getOptional(() => ctx.get("clientModules").graph().release.version),
      pluginVersion: this.pluginVersion,
      directories: getDirectories(ctx),
      presets: presets?.length ? presets.map(({ id }) => id) : undefined,
      features: this.features.listStatuses(),
    };
    if (!this.isStopped && JSON.stringify(report) !== JSON.stringify(this.storedReport)) {
      await retryRename(() => this.isStopped || this.writeReport(report));
    }
  }

  /** @param {Record<string, unknown>} report */
  writeReport(report) {
    const pathPrefix = path.join(
      this.directory,
      `${encodeURIComponent(this.profile)}.${process.pid}`,
    );
    const text = `${JSON.stringify({ ...report, time: Date.now() })}\n`;
    fs.writeFileSync(`${pathPrefix}.tmp`, text, { mode: 0o600, flush: true });
    fs.renameSync(`${pathPrefix}.tmp`, `${pathPrefix}.json`);
    this.storedReport = report;
  }
}
