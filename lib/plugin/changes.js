// Tells clients when their view of a session is stale.

import fs from "node:fs/promises";

import { notifyClients, reloadCache } from "./internals.js";

/** @typedef {import("./dsh.js").SessionEvent} SessionEvent */

/** Records log rewrites, which append no event that a client would receive. */
export class RewriteTracker {
  /**
   * The latest rewrite of each session, as `GET /dsh-plumbing/changes` returns it.
   * @type {Map<string, { stamp: string, isGone: boolean, erasureStamp?: string }>}
   */
  latestBySessionId = new Map();
  /** @type {Map<string, string>} changes each time text is erased from the session */
  erasureStampsById = new Map();

  /** @param {import("./dsh.js").Context} ctx */
  constructor(ctx) {
    this.ctx = ctx;
  }

  /**
   * Returns a value that changes with every command that changes the home, including those that
   * do not notify DSH, such as a purge of the trash.
   */
  async readHomeStamp() {
    const logPath = this.ctx.dshHomePath("dsh-plumbing", "operations", "log.ndjson");
    const metadata = await fs.stat(logPath).catch(() => null);
    return metadata ? `${metadata.mtimeMs}:${metadata.size}` : "";
  }

  /** @param {string[]} sessionIds */
  async notifyRewrite(sessionIds) {
    for (const sessionId of sessionIds) await reloadCache(this.ctx, sessionId);
    for (const sessionId of sessionIds) {
      const { isDeleted } = await notifyClients(this.ctx, sessionId);
      const [stamp, erasureStamp] = [crypto.randomUUID(), this.erasureStampsById.get(sessionId)];
      this.latestBySessionId.set(sessionId, { stamp, isGone: isDeleted, erasureStamp });
    }
  }
}

/**
 * Registers `plumbingRevision`, the seq of the latest event that changed a turn's state, and
 * `plumbingRunning`, which is 1 while a turn is running.
 * @param {import("./dsh.js").Context} ctx
 */
export function registerProjections(ctx) {
  const schema = { parse: Number };
  /** @type {(key: string, apply: (state: number, event: SessionEvent) => number) => void} */
  const registerProjection = (key, apply) =>
    ctx.sessionProjections.register({
      key,
      apply,
      stateVersion: 2,
      stateSchema: schema,
      init: () => 0,
      wire: { viewSchema: schema, view: Number },
    });
  registerProjection("plumbingRevision", (revision, { surfaceOp, type, seq }) =>
    typeof surfaceOp === "object" || type === "turn/end" ? seq : revision,
  );
  registerProjection("plumbingRunning", (running, { type }) =>
    type === "turn/start" ? 1 : type === "turn/end" ? 0 : running,
  );
}
