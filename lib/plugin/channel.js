// The requests by which a command edits a session or a list that this DSH process holds.
// dsh-log(5) specifies the protocol.

import { randomUUID } from "node:crypto";
import fs from "node:fs/promises";
import path from "node:path";

import { CommandError, formatValue, readLines } from "./commands.js";
import {
  findRewriteObstacle,
  isPaused,
  repairTornTail,
  replaceLog,
  runWhilePaused,
} from "./internals.js";
import { eraseMemory, inspectMemory } from "./memory.js";
import { applyRegistryUpdates, publishSessions } from "./registry.js";
import { getHostsDirectory } from "./socket.js";
import { applyWorkspaceUpdates } from "./workspaces.js";

/** @typedef {import("./dsh.js").Agent} Agent */
/** @typedef {import("./dsh.js").SessionEvent} SessionEvent */
/** @typedef {import("./internals.js").ReplaceRequest} ReplaceRequest */
/** @typedef {import("./memory.js").EraseRequest} EraseRequest */
/** @typedef {import("./registry.js").RegistryUpdate} RegistryUpdate */
/** @typedef {{ protocol: number, session: string, home?: boolean }} OpenRequest */
/**
 * @typedef {object} ChannelServices
 * @property {import("./dsh.js").Context} ctx
 * @property {import("./features.js").FeatureSet} features
 * @property {import("./release.js").SessionReleaser} releaser
 * @property {import("./changes.js").RewriteTracker} rewriteTracker
 */

const PROTOCOL_VERSION = 2;
const MAX_UNAUTHORIZED_BYTES = 4 << 20;

/**
 * Runs `job` and prevents `agent` from starting a turn meanwhile. Throws `busy` during a turn.
 * @template T
 * @param {Agent} agent
 * @param {() => Promise<T>} job
 * @returns {Promise<T>}
 */
function runWhileIdle(agent, job) {
  if (isPaused(agent)) return runWhilePaused(agent, job);
  try {
    return agent.runMaintenance(job);
  } catch {
    throw new CommandError(
      "busy",
      `a turn is running in session ${agent.id}; wait for it to end, or stop it in DSH`,
    );
  }
}

/**
 * Appends `events` to `session`. Throws `busy` unless their seqs continue from `session.seq`.
 * @param {import("./dsh.js").Session} session
 * @param {SessionEvent[]} events
 */
export function appendEvents(session, events) {
  if (events.some((event, index) => event.seq !== session.seq + index)) {
    throw new CommandError(
      "busy",
      `session ${session.header.id} has new events since it was read: ` +
        `its next seq is ${session.seq}, and the events start at ${formatValue(events[0].seq)}`,
    );
  }
  for (const { type, data, surfaceOp, sourceEventSeqs } of events) {
    session.append(type, data, { surfaceOp, sourceEventSeqs });
  }
}

/** A client connection, which can open either one session or the home. */
export class ChannelConnection {
  /**
   * The one connection that may edit each session. A rewrite can preserve the log's length, so the
   * length check alone would not detect a concurrent edit.
   * @type {Map<string, ChannelConnection>}
   */
  static editorsBySessionId = new Map();
  /** @type {{ agent?: Agent, proofPath: string } | undefined} without `agent`, the home */
  target;
  isAuthorized = false;
  disconnection = Promise.withResolvers();

  /**
   * @param {ChannelServices} services
   * @param {import("node:net").Socket} socket
   */
  constructor({ ctx, features, releaser, rewriteTracker }, socket) {
    this.ctx = ctx;
    this.features = features;
    this.releaser = releaser;
    this.rewriteTracker = rewriteTracker;
    this.socket = socket;
  }

  async serveRequests() {
    const { socket } = this;
    socket.on("error", () => socket.destroy());
    socket.on("readable", () => {
      if (!this.isAuthorized && socket.bytesRead > MAX_UNAUTHORIZED_BYTES) socket.destroy();
    });
    try {
      for await (const line of readLines(socket)) {
        socket.write(`${JSON.stringify(await this.handleLine(line))}\n`);
      }
    } catch {
      socket.destroy();
    }
    if (this.target?.agent && this.isAuthorized) {
      ChannelConnection.editorsBySessionId.delete(this.target.agent.id);
    }
    this.disconnection.resolve(undefined);
  }

  /**
   * @param {string} line a request in JSON
   * @returns {Promise<object>} the reply, which has `busy` or `error` if the request failed
   */
  async handleLine(line) {
    try {
      return (await this.handleRequest(JSON.parse(line))) ?? {};
    } catch (error) {
      const { cause, message } = /** @type {Error} */ (error);
      return cause === "busy" ? { busy: message } : { error: message };
    }
  }

  /**
   * @param {{ op: string, sessions: string[], updates: RegistryUpdate[], workspaces?: unknown } & OpenRequest & ReplaceRequest & EraseRequest} request
   * @returns {Promise<object | void>}
   */
  async handleRequest(request) {
    switch (request.op) {
      case "open":
        return this.handleOpen(request);
      case "prove":
        return this.handleProve();
      case "append":
        return this.handleAppend(this.requireAuthorizedAgent(), request.events);
      case "replace":
        return this.handleReplace(this.requireAuthorizedAgent(), request);
      case "release":
        return this.handleRelease(this.requireAuthorizedAgent());
      case "registry":
        return this.handleRegistry(request.updates, request.workspaces);
      case "inspect":
        this.requireAuthorizedHome();
        return { memory: await inspectMemory(this.ctx, request.sessions) };
      case "erase":
        this.requireAuthorizedHome();
        return eraseMemory(this.ctx, this.features, request);
      case "reload":
        return this.handleReload(request.sessions);
      case "refresh":
        return this.handleRefresh(request.sessions);
      default:
        throw new Error(`unknown channel operation ${formatValue(request.op)}`);
    }
  }

  /**
   * Returns the name of the file that the client must create in the log's directory, or for `home`
   * in the hosts directory. Returns `{}` if the session is not open in this process.
   * @param {OpenRequest} request
   */
  handleOpen({ session: sessionId, home, protocol: protocolVersion }) {
    const agent = home === true ? undefined : this.ctx.agents.get(sessionId);
    if (!agent && home !== true) return {};
    if (this.target) {
      throw new Error(`this connection has already opened ${this.target.agent?.id ?? "the home"}`);
    }
    if (protocolVersion !== PROTOCOL_VERSION) {
      throw new Error(
        `the command uses protocol ${formatValue(protocolVersion)} and the plugin uses ` +
          `${PROTOCOL_VERSION}; run \`dsh-setup plugin\`, and restart DSH`,
      );
    }
    const directory = agent
      ? path.dirname(this.ctx.sessionPersistence.locate(agent.session.header).path)
      : getHostsDirectory(this.ctx);
    const challenge = `.dsh-plumbing-proof.${randomUUID()}`;
    this.target = { agent, proofPath: path.join(directory, challenge) };
    return { challenge };
  }

  /**
   * Authorizes the connection if the challenge file exists. Connecting does not prove write access,
   * because a process in a read-only sandbox can connect too.
   */
  async handleProve() {
    const { target } = this;
    if (!target || !(await fs.lstat(target.proofPath).catch(() => null))) {
      throw new Error("write access is unproven: send open, then create its challenge file");
    }
    const { agent } = target;
    if (agent && ChannelConnection.editorsBySessionId.has(agent.id)) {
      throw new CommandError("busy", `another command is editing session ${agent.id}`);
    }
    this.isAuthorized = true;
    if (!agent) return {};
    ChannelConnection.editorsBySessionId.set(agent.id, this);
    await this.ctx.sessions.flush(this.requireAuthorizedAgent().session);
    await repairTornTail(this.ctx, agent.session);
    const replaceError = findRewriteObstacle(this.ctx, agent.session);
    const appliesPending = !this.features.findDisabledReason("forks");
    const running = agent.status === "running" && !isPaused(agent);
    return { running, appliesPending, replaceError };
  }

  requireAuthorizedAgent() {
    const agent = this.isAuthorized && this.target?.agent;
    if (!agent) throw new Error("no session is authorized: send open and prove first");
    if (this.ctx.agents.get(agent.id) === agent) return agent;
    throw new CommandError("busy", `DSH has closed session ${agent.id} since it was read`);
  }

  /**
   * @param {Agent} agent
   * @param {SessionEvent[]} events
   */
  async handleAppend(agent, events) {
    await runWhileIdle(agent, async () => {
      appendEvents(agent.session, events);
      await this.ctx.sessions.flush(agent.session);
    });
  }

  /**
   * @param {Agent} agent
   * @param {ReplaceRequest} request
   */
  async handleReplace(agent, request) {
    const applyRequest = () => replaceLog(this.ctx, agent.session, request);
    await (request.rowsOnly ? applyRequest() : runWhileIdle(agent, applyRequest));
    await this.rewriteTracker.notifyRewrite([agent.id]);
  }

  /** @param {Agent} agent */
  async handleRelease(agent) {
    this.features.requireFeature("release");
    await this.releaser.releaseSession(agent, this.disconnection.promise);
    // DSH tells the pages that a closed session was removed, but its log still exists.
    await publishSessions(this.ctx, [agent.id]).catch((error) =>
      this.ctx.logger.warn(`dsh-plumbing: ${error}`),
    );
    await this.rewriteTracker.notifyRewrite([agent.id]);
  }

  requireAuthorizedHome() {
    if (!this.isAuthorized || this.target?.agent) {
      throw new Error("the home is not authorized: send open with home, and prove first");
    }
  }

  /** @param {string[]} sessionIds the sessions of which a page must drop its copy of the events */
  async handleReload(sessionIds) {
    this.requireAuthorizedHome();
    for (const id of sessionIds) this.rewriteTracker.erasureStampsById.set(id, randomUUID());
    // The sidebar row of a closed session can have the erased text in its title.
    await publishSessions(this.ctx, sessionIds);
    await this.rewriteTracker.notifyRewrite(sessionIds);
  }

  /**
   * @param {RegistryUpdate[]} updates
   * @param {unknown} workspaces
   */
  async handleRegistry(updates, workspaces = []) {
    this.requireAuthorizedHome();
    await applyWorkspaceUpdates(this.ctx, workspaces, () =>
      applyRegistryUpdates(this.ctx, this.features, updates, (sessionIds) =>
        this.handleRefresh(sessionIds),
      ),
    );
  }

  /** @param {string[]} sessionIds */
  async handleRefresh(sessionIds) {
    await this.rewriteTracker.notifyRewrite(sessionIds);
    for (const sessionId of sessionIds) this.releaser.allowResume(sessionId);
  }
}
