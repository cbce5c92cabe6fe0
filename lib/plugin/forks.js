// Hides in a new fork what its origin hides. DSH copies only the events before the fork point,
// which omits the tombstones that were appended later. A running subagent also follows the
// later hides and restores of its origin, between two steps.

import { AsyncLocalStorage } from "node:async_hooks";
import fs from "node:fs";
import path from "node:path";

import { appendEvents } from "./channel.js";
import { interceptMethod } from "./intercept.js";
import { pauseAgent } from "./internals.js";

/** @typedef {import("./dsh.js").Session} Session */
/** @typedef {(string | null)[]} OriginIds null is an origin that DSH did not name */

/**
 * A fork is pending until its tombstones are stored, and sends no model request meanwhile. A marker
 * file keeps it pending across a restart.
 */
export class ForkService {
  /** @type {AsyncLocalStorage<string | undefined>} the origin of the fork that DSH is creating */
  originStorage = new AsyncLocalStorage();
  /** @type {Map<string, OriginIds>} the pending forks whose marker file could not be written */
  unstoredMarkers = new Map();
  /** @type {Map<string, string>} the parent of each subagent for which an attempt failed */
  parentIdsByFailedChild = new Map();

  /**
   * @param {import("./dsh.js").Context} ctx
   * @param {import("./commands.js").CommandRunner} commandRunner
   */
  constructor(ctx, commandRunner) {
    this.ctx = ctx;
    this.commandRunner = commandRunner;
  }

  registerListeners() {
    const { ctx, originStorage } = this;
    ctx.inject(["sessionController"], (scope) =>
      interceptMethod(scope, scope.get("sessionController"), "fork", (request, fork) =>
        originStorage.run(request?.sessionId, fork),
      ),
    );
    interceptMethod(ctx, ctx.agents, "create", (options, create) =>
      options?.parentSource ? originStorage.run(options.parentSource.sessionId, create) : create(),
    );
    ctx.on("agent/created", async ({ agent: { session }, source }) => {
      const { id, isSeeded, parentSession } = session.header;
      if (!isSeeded) return;
      // A resumed fork gets no new marker, so that a turn restored in it stays restored.
      if (source === "startup") {
        const originId = parentSession ?? originStorage.getStore() ?? null;
        this.writeMarker(id, [originId, ...((originId && this.readMarker(originId)) || [])]);
      }
      // An exception from this listener would abort the fork and leave its directory on disk.
      await this.copyTombstones(session).catch((error) => ctx.logger.warn(error.message));
    });
    ctx.on(
      "agent/pre-step",
      async ({ agent }, next) => {
        if (agent.session.header.isSeeded) {
          await this.copyTombstones(agent.session);
          await this.applyPendingChanges(agent);
        }
        return next();
      },
      { prepend: true },
    );
    // A compaction sends the context without a step.
    ctx.on("llm/stream", ({ sessionId }, next) => {
      if (sessionId && this.readMarker(sessionId)) throw this.buildPendingError(sessionId);
      return next();
    });
  }

  /**
   * Returns whether the session or one of its subagents is a pending fork.
   * @param {string} sessionId
   */
  hasPendingFork(sessionId) {
    const children = [...this.parentIdsByFailedChild].filter(([, id]) => id === sessionId);
    return [sessionId, ...children.map(([id]) => id)].some((id) => this.readMarker(id));
  }

  /** @param {Session} session */
  hasPendingChanges({ header }) {
    const logPath = header.isSeeded && this.ctx.sessionPersistence.locate?.(header)?.path;
    return (
      !!logPath && fs.existsSync(path.join(path.dirname(logPath), "dsh-plumbing.pending.json"))
    );
  }

  /**
   * Applies what a subagent missed while it was running. Throws if a hide fails, so that no request
   * is sent.
   * @param {import("./dsh.js").Agent} agent
   */
  async applyPendingChanges(agent) {
    if (!this.hasPendingChanges(agent.session)) return;
    await pauseAgent(agent, () =>
      this.commandRunner.runOnSession("dsh-tombstone", agent.id, ["--pending", "--wait=30"]),
    ).catch((error) => {
      throw new Error(
        `dsh-plumbing: cannot hide in subagent ${agent.id} what its parent hides ` +
          `(${error.message}), so no model request was sent. The next prompt retries.`,
      );
    });
  }

  /**
   * Completes `session` if it is a pending fork.
   * @param {Session} session
   */
  async copyTombstones(session) {
    const { header } = session;
    const originIds = this.readMarker(header.id);
    if (!originIds) return;
    try {
      for (const originId of originIds) await this.copyFromOrigin(session, originId);
      await this.ctx.sessions.flush(session);
      if (!this.unstoredMarkers.delete(header.id)) {
        fs.rmSync(this.getMarkerPath(header.id), { force: true });
      }
      this.parentIdsByFailedChild.delete(header.id);
    } catch (error) {
      if (header.origin === "subagent" && header.parentSession) {
        this.parentIdsByFailedChild.set(header.id, header.parentSession);
      }
      throw this.buildPendingError(header.id, ` (${/** @type {Error} */ (error).message})`);
    }
  }

  /**
   * @param {Session} session
   * @param {string | null} originId if null, dsh-tombstone searches the home for the origin
   */
  async copyFromOrigin(session, originId) {
    const { commandRunner } = this;
    if (originId && !(await this.hasHiddenMessages(originId))) return;
    // Without an origin id, the command looks for the fork's own log in the home.
    if (!originId) await this.ctx.sessions.flush(session);
    const header = { type: "session", delegationDepth: 0, ...session.header };
    const flags = originId ? ["--like", "@"] : ["--like"];
    const log = [header, ...session.snapshotEvents()];
    appendEvents(
      session,
      await commandRunner.runCommand("dsh-tombstone", flags, originId ?? undefined, log),
    );
  }

  /** @param {string} sessionId */
  async hasHiddenMessages(sessionId) {
    const session = this.ctx.agents.get(sessionId)?.session;
    if (session && this.hasPendingChanges(session)) return true;
    // An origin without a replacement hides nothing, so its forks work even if the commands fail.
    if (session?.snapshotEvents().every(({ surfaceOp }) => typeof surfaceOp !== "object"))
      return false;
    return (await this.commandRunner.runOnSession("dsh-trace", sessionId, [])).length > 0;
  }

  /**
   * @param {string} sessionId
   * @param {string} [detail]
   */
  buildPendingError(sessionId, detail = "") {
    const override = this.unstoredMarkers.has(sessionId)
      ? ""
      : ` To send the hidden text instead, delete ${this.getMarkerPath(sessionId)}`;
    return new Error(
      `dsh-plumbing: cannot copy the origin's tombstones to fork ${sessionId}${detail}, so no ` +
        `model request was sent. The next prompt retries.${override}`,
    );
  }

  /** @param {string} sessionId */
  getMarkerPath(sessionId) {
    return this.ctx.dshHomePath("dsh-plumbing", "forks", `${encodeURIComponent(sessionId)}.json`);
  }

  /**
   * @param {string} sessionId
   * @returns {OriginIds | undefined} undefined unless the session is a pending fork
   */
  readMarker(sessionId) {
    const markerPath = this.getMarkerPath(sessionId);
    const originIds = this.unstoredMarkers.get(sessionId);
    if (originIds || !fs.existsSync(markerPath)) return originIds;
    try {
      return [...JSON.parse(fs.readFileSync(markerPath, "utf8")).origins];
    } catch {
      return [null];
    }
  }

  /**
   * @param {string} sessionId
   * @param {OriginIds} origins
   */
  writeMarker(sessionId, origins) {
    const markerPath = this.getMarkerPath(sessionId);
    try {
      fs.mkdirSync(path.dirname(markerPath), { recursive: true, mode: 0o700 });
      fs.writeFileSync(markerPath, JSON.stringify({ origins }), { mode: 0o600, flush: true });
    } catch {
      this.unstoredMarkers.set(sessionId, origins);
    }
  }
}
