// Replaces the log of an open session, and notifies DSH and its clients of the change.
//
// DSH has no public API for this. If a private field that it needs is missing, the replacement
// fails with `busy`.

import fs from "node:fs";
import path from "node:path";
import { setImmediate } from "node:timers/promises";

import { CommandError, formatValue } from "./commands.js";
import { getDirectories } from "./report.js";

/** @typedef {import("./dsh.js").Context} Context */
/** @typedef {import("./dsh.js").SessionEvent} SessionEvent */
/**
 * @typedef {object} ReplaceRequest the channel's `replace` request, specified in dsh-log(5)
 * @property {string} file
 * @property {number} length
 * @property {boolean} rowsOnly
 * @property {string[]} keep
 * @property {SessionEvent[]} events
 * @property {SessionEvent[]} changed
 */

/** @type {WeakMap<object, Promise<unknown>[]>} the channel's jobs of each paused agent */
const jobsByPausedAgent = new WeakMap();

/**
 * Whether `agent` waits between two steps, so that its log may be edited during its turn.
 * @param {import("./dsh.js").Agent} agent
 */
export const isPaused = (agent) => jobsByPausedAgent.has(agent);

/**
 * Runs `job`. The paused `agent` does not continue until it has settled.
 * @template T
 * @param {import("./dsh.js").Agent} agent
 * @param {() => Promise<T>} job
 */
export function runWhilePaused(agent, job) {
  const result = job();
  jobsByPausedAgent.get(agent)?.push(result);
  return result;
}

/**
 * Marks `agent` as paused during `action`. It must be called from the agent's `pre-step` event.
 * @param {import("./dsh.js").Agent} agent
 * @param {() => Promise<unknown>} action
 */
export async function pauseAgent(agent, action) {
  /** @type {Promise<unknown>[]} */
  const jobs = [];
  jobsByPausedAgent.set(agent, jobs);
  try {
    await action();
  } finally {
    jobsByPausedAgent.delete(agent);
    await Promise.allSettled(jobs);
  }
}

/** Serializes replacements, because each one temporarily overrides the cache's `put` method. */
let replacementQueue = Promise.resolve();

/**
 * @param {Context} ctx
 * @param {import("./dsh.js").Session} session
 * @param {ReplaceRequest} request
 */
export function replaceLog(ctx, session, request) {
  const result = replacementQueue.then(() => new LogReplacer(ctx, session).applyRequest(request));
  replacementQueue = result.catch(() => {});
  return result;
}

/**
 * Returns the first private field that a replacement needs and DSH lacks. Without `session`, only
 * the fields of the services are tested.
 * @param {any} ctx
 * @param {any} [session]
 */
function findMissingField(ctx, session) {
  const writers = ctx.sessionPersistence.tracker?.writers;
  const [cache, meter] = [ctx.get("sessionProjectionCache"), ctx.get("tokenMeter")];
  const registrations = ctx.get("sessionProjections")?.registrations;
  const [writer, surface] = [writers?.get(session?.id), session?.surfaceManager];
  const foldFields = ["eventsSnapshot", "headerFoldSeq", "contextFoldSeq", "toolHistorySeq"];
  const resultsByField = {
    "sessionPersistence.tracker": writers,
    "sessionProjections.registrations":
      registrations && [...registrations.values()].every((projection) => projection.cells),
    "tokenMeter.states": !meter || meter.states,
    "sessionProjectionCache.table": !cache || (cache.put && cache.table?.get),
    ...(session && {
      "log writer":
        writer?.enqueueChain &&
        Array.isArray(writer.buffered) &&
        Number.isInteger(writer.state?.cursor),
      "session.log":
        session.log?.length === session.seq &&
        session.toolHistoryProjection &&
        foldFields.every((field) => field in session),
      "session.surfaceManager":
        Object.keys(surface?._state ?? {}).join() === Object.keys(createEmptySurface(0)).join() &&
        Number.isInteger(surface._lastProcessedSeq),
    }),
  };
  return Object.entries(resultsByField).find(([, result]) => !result)?.[0];
}

/** @param {Context} ctx */
export function probeRewrite(ctx) {
  const field = findMissingField(ctx, ctx.agents.list()[0]?.session);
  return field && `DSH has no compatible ${field}`;
}

/**
 * Returns why the log of the open `session` cannot be replaced, if it cannot.
 * @param {Context} ctx
 * @param {import("./dsh.js").Session} session
 */
export function findRewriteObstacle(ctx, session) {
  const field = findMissingField(ctx, session);
  return field && `cannot rewrite an open session: DSH has no compatible ${field}; quit DSH first`;
}

/**
 * `recoveredTail` is an empty array in a resumed session that has not been appended to.
 * @param {any} state of a session's writer
 */
const hasTornTail = (state) =>
  state?.tornTruncateTo !== undefined || state?.recoveredTail?.length > 0;

/**
 * Makes DSH repair a torn tail now. It defers that to its next append, and until then the file
 * differs from the events in memory.
 * @param {any} ctx
 * @param {import("./dsh.js").Session} session
 */
export async function repairTornTail(ctx, { header }) {
  const writer = ctx.sessionPersistence.tracker?.writers?.get(header.id);
  const { state, storage } = writer ?? {};
  if (!hasTornTail(state) || !storage?.truncateTornTail || !storage.persistBatch) return;
  await writer.enqueueChain(async () => {
    if (state.tornTruncateTo !== undefined) {
      await storage.truncateTornTail(writer.header, state.tornTruncateTo);
      state.tornTruncateTo = undefined;
    }
    const { recoveredTail: events, materialized, inheritedEventCount } = state;
    if (!events?.length) return;
    await storage.persistBatch(writer.header, events, materialized, inheritedEventCount);
    state.recoveredTail = undefined;
  });
}

class LogReplacer {
  /**
   * Throws `busy` unless DSH's private fields have the expected structure.
   * @param {any} ctx
   * @param {any} session
   */
  constructor(ctx, session) {
    const obstacle = findRewriteObstacle(ctx, session);
    if (obstacle) throw new CommandError("busy", obstacle);
    this.ctx = ctx;
    this.session = session;
    this.writer = ctx.sessionPersistence.tracker.writers.get(session.id);
    this.cache = ctx.get("sessionProjectionCache");
    this.meter = ctx.get("tokenMeter");
    this.projections = [...ctx.get("sessionProjections").registrations.values()];
  }

  /** @param {ReplaceRequest} request */
  async applyRequest(request) {
    const { ctx, session, writer, cache } = this;
    const originalPut = cache?.put;
    // Drop this session's cache writes: a delayed record of the old events would appear current.
    if (cache) {
      cache.put = async (/** @type {string} */ sessionId, /** @type {unknown[]} */ ...args) =>
        sessionId === session.id || originalPut.call(cache, sessionId, ...args);
    }
    try {
      await this.trimCache(request.keep);
      await writer.enqueueChain(() => this.swapLog(request));
      await ctx.sessions.flush(session);
      await setImmediate();
    } finally {
      if (cache) cache.put = originalPut;
      await cache?.write(session).catch(() => {});
    }
  }

  /** @param {string[]} preservedRowNames the rows that remain in the session's cache record */
  async trimCache(preservedRowNames) {
    const [table, { id }] = [this.cache?.table, this.session];
    const record = table?.get(id);
    if (!record) return;
    const rows = Object.entries(record.rows).filter(([name]) => preservedRowNames.includes(name));
    await (rows.length
      ? table.put(id, { ...record, rows: Object.fromEntries(rows) })
      : table.delete(id));
  }

  /**
   * Renames `file` over the log and updates the events in memory. It runs in the writer's queue and
   * is synchronous, so no other code observes a state in which disk and memory differ.
   * @param {ReplaceRequest} request
   */
  swapLog({ file, length, rowsOnly, events, changed }) {
    const { session, writer } = this;
    const logPath = fs.realpathSync(this.ctx.sessionPersistence.locate(session.header).path);
    const copyPath = path.join(path.dirname(logPath), path.basename(file));
    const appendedBytes = fs.statSync(logPath).size - length;
    const hasNewEvents = appendedBytes !== 0 || session.seq !== writer.state.cursor;
    if (!copyPath.startsWith(`${logPath}.`) || changed.some(({ seq }) => !(seq in session.log))) {
      throw new Error(`file ${formatValue(file)} is not a temporary copy of the log ${logPath}`);
    } else if (
      writer.closing ||
      hasTornTail(writer.state) ||
      appendedBytes < 0 ||
      (hasNewEvents && (!rowsOnly || events.length))
    ) {
      throw new CommandError("busy", `the log of session ${session.id} changed after it was read`);
    }
    if (appendedBytes) copyLogTail(logPath, appendedBytes, copyPath);
    fs.renameSync(copyPath, logPath);

    for (const event of changed) session.log[event.seq] = deepFreeze(event);
    this.invalidateProjections(rowsOnly);
    // The new file already contains `events`. They are appended only to notify DSH's listeners.
    for (const event of events) {
      const { type, data, surfaceOp, sourceEventSeqs } = event;
      session.append(type, data, { surfaceOp, sourceEventSeqs });
      writer.buffered.shift();
      writer.state.cursor += 1;
      session.log[event.seq] = deepFreeze(event);
      session.eventsSnapshot = undefined;
    }
    syncDirectory(path.dirname(logPath));
  }

  /**
   * Clears the state that DSH derives from the events. DSH recomputes it on the next access.
   * @param {boolean} rowsOnly only catalog rows changed, so the surface and the meter stay valid
   */
  invalidateProjections(rowsOnly) {
    const { session } = this;
    session.eventsSnapshot = this.writer.state.primed = undefined;
    for (const { cells } of this.projections) cells.delete(session);
    if (rowsOnly) return;
    const surface = session.surfaceManager;
    const { replaceGeneration, contentGeneration } = surface._state;
    surface._state = createEmptySurface(Math.max(replaceGeneration, contentGeneration) + 1);
    Object.assign(surface, { _lastProcessedSeq: -1, _pendingPlan: undefined });
    Object.assign(session, { headerFoldSeq: 0, contextFoldSeq: 0, toolHistorySeq: 0 });
    session.toolHistoryProjection = new session.toolHistoryProjection.constructor();
    this.meter?.states.delete(session);
  }
}

/** @param {number} generation */
function createEmptySurface(generation) {
  return {
    nodes: [],
    replaceGeneration: generation,
    contentGeneration: generation,
    projectedMessages: new Map(),
    projections: new Set(),
  };
}

/** @type {<T>(value: T) => T} */
function deepFreeze(value) {
  if (value && typeof value === "object") Object.values(value).forEach(deepFreeze);
  return Object.freeze(value);
}

/**
 * Appends the last `byteCount` bytes of `logPath` to `copyPath`. They are the frames that a running
 * turn wrote after the command read the log.
 * @param {string} logPath
 * @param {number} byteCount
 * @param {string} copyPath
 */
function copyLogTail(logPath, byteCount, copyPath) {
  const [descriptor, tail] = [fs.openSync(logPath, "r"), Buffer.alloc(byteCount)];
  try {
    const tailOffset = fs.fstatSync(descriptor).size - byteCount;
    if (fs.readSync(descriptor, tail, 0, byteCount, tailOffset) < byteCount) {
      throw new CommandError("busy", `cannot read the last ${byteCount} bytes of ${logPath}`);
    }
  } finally {
    fs.closeSync(descriptor);
  }
  fs.appendFileSync(copyPath, tail, { flush: true });
}

/** @param {string} directory */
function syncDirectory(directory) {
  if (process.platform === "win32") return;
  const descriptor = fs.openSync(directory, "r");
  try {
    fs.fsyncSync(descriptor);
  } finally {
    fs.closeSync(descriptor);
  }
}

/**
 * Waits for the cache record that DSH writes when it closes `session`, which would otherwise
 * reappear after a command has deleted it.
 * @param {any} ctx
 * @param {import("./dsh.js").Session} session
 */
export async function flushCache(ctx, session) {
  await ctx
    .get("sessionProjectionCache")
    ?.write?.(session)
    .catch(() => {});
}

/**
 * Reloads the in-memory cache record of `sessionId` from disk, unless the session is open.
 * @param {any} ctx
 * @param {string} sessionId
 */
export async function reloadCache(ctx, sessionId) {
  if (!/^[\w-]+$/.test(sessionId) || ctx.agents.get(sessionId)) return;
  const table = ctx.get("sessionProjectionCache")?.table;
  const cachePath = path.join(
    getDirectories(ctx).storage ?? ctx.dshHomePath("storages"),
    "session_projcache",
    "sessions",
    `${sessionId}.json`,
  );
  const cacheEntry = await fs.promises
    .readFile(cachePath, "utf8")
    .then(JSON.parse)
    .catch(() => null);
  await (cacheEntry?.record ? table?.put(sessionId, cacheEntry.record) : table?.delete(sessionId));
}

/**
 * Emits one of DSH's session events, because a plugin cannot send custom events to clients.
 * @param {any} ctx
 * @param {string} sessionId
 */
export async function notifyClients(ctx, sessionId) {
  const agent = ctx.agents.get(sessionId);
  const metadata = agent
    ? {}
    : await (ctx.sessionPersistence.stat?.(sessionId) ?? Promise.resolve({})).catch(() => ({}));
  const isDeleted = !metadata;
  // For a subagent, clients interpret "removed" as inactive, and any status event as active.
  if (isDeleted || metadata.header?.origin === "subagent") {
    ctx.emit("api-session/removed", sessionId);
  } else {
    ctx.emit("api-session/status", sessionId, agent?.status === "running");
  }
  return { isDeleted };
}
