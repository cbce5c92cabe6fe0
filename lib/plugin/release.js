// Closes an open session, so that a command can acquire its lock and move or delete it.

import { CommandError } from "./commands.js";
import { interceptMethod } from "./intercept.js";
import { flushCache } from "./internals.js";
import { listOpenSubtrees } from "./subagents.js";

/** @typedef {import("./dsh.js").Agent} Agent */

/** How long a released session stays closed after its command has disconnected. */
const RESUME_DELAY_MS = 5000;

export class SessionReleaser {
  /** @type {WeakMap<Agent, () => Promise<void>>} DSH returns these only to an agent's creator */
  disposersByAgent = new WeakMap();
  /** @type {Map<string, PromiseWithResolvers<void>>} */
  resumeBarriersById = new Map();

  /** @param {import("./dsh.js").Context} ctx */
  constructor(ctx) {
    this.ctx = ctx;
  }

  interceptAgents() {
    const { ctx } = this;
    /** @param {{ agent?: Agent, dispose?: () => Promise<void> }} handle */
    const recordDisposer = (handle) => {
      if (handle?.agent && handle.dispose) {
        this.disposersByAgent.set(handle.agent, handle.dispose.bind(handle));
      }
      return handle;
    };
    interceptMethod(ctx, ctx.agents, "create", async (_, create) => recordDisposer(await create()));
    interceptMethod(ctx, ctx.agents, "resume", async (options, resume) => {
      await this.resumeBarriersById.get(options?.resumeSessionId)?.promise;
      return recordDisposer(await resume());
    });
  }

  /**
   * Closes the session of `agent`, and frees its lock. Throws `busy` if any of its work is running.
   * @param {Agent} agent
   * @param {Promise<unknown>} disconnection resolves when the requesting command disconnects
   */
  async releaseSession(agent, disconnection) {
    const activity = this.findActivity(agent);
    if (activity) {
      throw new CommandError(
        "busy",
        `${activity} is running in session ${agent.id}; wait for it to end, or stop it in DSH`,
      );
    }
    const dispose = this.disposersByAgent.get(agent);
    if (!dispose) {
      throw new Error(`session ${agent.id} was opened before the plugin was loaded; restart DSH`);
    }
    let disposal;
    try {
      // This throws during a compaction. The job must not await the disposal, which waits for it.
      agent.runMaintenance(async () => void (disposal = dispose()));
    } catch {
      throw new CommandError("busy", `a maintenance task is running in session ${agent.id}`);
    }
    const barrier = Promise.withResolvers();
    this.allowResume(agent.id);
    this.resumeBarriersById.set(agent.id, barrier);
    disconnection.then(() => setTimeout(barrier.resolve, RESUME_DELAY_MS).unref());
    await disposal;
    await flushCache(this.ctx, agent.session);
  }

  /**
   * Lets DSH open the released session again before `RESUME_DELAY_MS` has elapsed.
   * @param {string} sessionId
   */
  allowResume(sessionId) {
    this.resumeBarriersById.get(sessionId)?.resolve();
    this.resumeBarriersById.delete(sessionId);
  }

  /**
   * Returns a description of the work that closing `agent` would abort, if there is any.
   * @param {Agent} agent
   */
  findActivity(agent) {
    if (agent.status === "running" || agent.session.header.origin === "subagent") return "a turn";
    if (listOpenSubtrees(this.ctx, [agent.id]).length > 1) return "a subagent";
    /** @type {{ owner?: string, status: string }[]} */
    const jobs = this.ctx.get("jobs")?.list(agent.id) ?? [];
    const activeJobs = jobs.filter(({ status }) => status === "running" || status === "stopping");
    return activeJobs.some(({ owner }) => owner === agent.id) ? "a background job" : undefined;
  }
}
