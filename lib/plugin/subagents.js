// Lists, stops, deletes and restores subagents. The model tools and the routes share this module.

import { setTimeout as sleep } from "node:timers/promises";

import { CommandError, formatValue } from "./commands.js";

/**
 * @typedef {object} CatalogRow an output record of dsh-find-catalog
 * @property {string} session
 * @property {string} childId
 * @property {string | null} label
 * @property {string | null} mode
 * @property {number} depth
 * @property {boolean | null} present
 * @property {boolean} running
 * @property {number | null} active
 */
/** @typedef {{ session: string, childId: string, status: string, row: string }} SubagentReceipt */
/**
 * @typedef {object} TrashRecord an output record of dsh-ls-sessions --trash
 * @property {string} session
 * @property {string} parent
 * @property {boolean} subagent
 * @property {number | null} active
 * @property {{ what: string, label: string | null }} trash
 */
/** @typedef {{ flags: string[], childIds: string[] }} ChildSelection arguments of dsh-rm-subagent */

const STOP_TIMEOUT_MS = 15_000;
const STOP_POLL_INTERVAL_MS = 20;

/** @type {ChildSelection} */
export const ALL_CHILDREN = { flags: ["--all-children"], childIds: [] };

/**
 * @param {string} childId
 * @param {unknown} recursive only `true` includes the descendants
 * @returns {ChildSelection}
 */
export function selectChild(childId, recursive) {
  return { flags: recursive === true ? ["--recursive"] : [], childIds: [childId] };
}

/**
 * @param {SubagentReceipt[]} receipts
 * @param {string} status
 */
export function getIdsByStatus(receipts, status) {
  return receipts.filter((receipt) => receipt.status === status).map(({ childId }) => childId);
}

/**
 * Returns the open agents among `rootIds` and their descendant subagents, parents first.
 * @param {import("./dsh.js").Context} ctx
 * @param {string[]} rootIds
 */
export function listOpenSubtrees({ agents }, rootIds) {
  const subagents = agents.list().filter(({ session }) => session.header.origin === "subagent");
  const ids = new Set(rootIds);
  // Iterating a Set also visits the ids that are added meanwhile.
  for (const parentId of ids) {
    for (const { id, session } of subagents)
      if (session.header.parentSession === parentId) ids.add(id);
  }
  return [...ids].flatMap((id) => agents.get(id) ?? []);
}

export class SubagentService {
  /** Serializes edits, so that none fails with `busy` because of another. */
  editQueue = Promise.resolve();
  isQueueRunPending = false;

  /**
   * @param {import("./dsh.js").Context} ctx
   * @param {import("./commands.js").CommandRunner} commandRunner
   */
  constructor(ctx, commandRunner) {
    this.ctx = ctx;
    this.commandRunner = commandRunner;
  }

  /**
   * Returns the descendants of `parentId` that match `filter`.
   * @param {string} parentId
   * @param {{ activity?: unknown, mode?: unknown, include_absent?: unknown }} filter
   * @param {boolean} [includesTime] adds `active`, the time of each subagent's last event
   */
  async listSubagents(parentId, { activity, mode, include_absent }, includesTime = false) {
    if (activity && activity !== "running" && activity !== "inactive") {
      throw new CommandError(
        "usage",
        `activity must be running or inactive, got ${formatValue(activity)}`,
      );
    }
    /** @type {CatalogRow[]} */
    const allRows = await this.commandRunner.runOnSession("dsh-find-catalog", parentId, [
      "--recursive",
    ]);
    const rows = allRows.filter((row) => include_absent === true || row.present !== false);
    const parentIds = new Set(rows.map((row) => row.session));
    const subagents = rows.map((row) => ({
      kind: "child",
      id: row.childId,
      parentId: row.session,
      depth: row.depth,
      activity: row.running || this.ctx.agents.get(row.childId) ? "running" : "inactive",
      mode: row.mode,
      label: row.label,
      hasChildren: parentIds.has(row.childId),
      present: row.present !== false,
      ...(includesTime && { active: row.active }),
    }));
    return subagents.filter(
      (subagent) =>
        (!activity || subagent.activity === activity) && (!mode || subagent.mode === mode),
    );
  }

  /**
   * Stops the subagents in `selection`. A dry run of dsh-rm-subagent resolves the selection and
   * verifies that `ancestorId` owns it.
   * @param {string} ancestorId
   * @param {ChildSelection} selection
   * @returns {Promise<string[]>} the ids of the subagents that were running
   */
  async stopSubagents(ancestorId, selection) {
    const { agents } = this.ctx;
    const subagents = this.ctx.get("subagents");
    const receipts = await this.runRemoveCommand(ancestorId, selection, "--dry-run");
    const runningChildren = receipts.filter(({ childId }) => agents.get(childId));
    const runningIds = runningChildren.map(({ childId }) => childId);
    const subtreeIds = listOpenSubtrees(this.ctx, runningIds).map(({ id }) => id);
    for (const { session: parentId, childId } of runningChildren) {
      const parent = agents.get(parentId);
      if (parent) await subagents?.drainChildren?.(parent, [childId]);
    }
    await this.cancelSubtrees(subtreeIds);
    return runningIds;
  }

  /**
   * Cancels the subagents in `rootIds` and their descendants, until DSH has closed them all. The
   * cancellation is repeated, because the end of a child starts a turn in its parent.
   * @param {string[]} rootIds
   */
  async cancelSubtrees(rootIds) {
    const deadline = Date.now() + STOP_TIMEOUT_MS;
    for (let agents; (agents = listOpenSubtrees(this.ctx, rootIds)).length > 0;) {
      if (Date.now() > deadline || !agents[0].cancel) {
        throw new CommandError("busy", `cannot stop subagent ${agents[0].id}; stop it in DSH`);
      }
      for (const agent of agents.toReversed()) agent.cancel?.({ kind: "parent" });
      await sleep(STOP_POLL_INTERVAL_MS);
    }
  }

  /**
   * Moves the subagents in `selection` to the trash. On `busy`, stops them and retries once.
   * @param {string} ancestorId
   * @param {ChildSelection} selection
   */
  deleteSubagents(ancestorId, selection) {
    const attemptDeletion = () => this.runRemoveCommand(ancestorId, selection, "--defer");
    return this.enqueueEdit(() =>
      attemptDeletion().catch(async (error) => {
        if (error.cause !== "busy") throw error;
        await this.stopSubagents(ancestorId, selection);
        return attemptDeletion();
      }),
    );
  }

  /**
   * Returns the subagents that were deleted from `ancestorId` or from one of its descendants.
   * @param {string} ancestorId
   */
  async listTrash(ancestorId) {
    /** @type {TrashRecord[]} */
    const records = await this.commandRunner.runCommand("dsh-ls-sessions", ["--trash"]);
    const children = records.filter(({ subagent, trash }) => subagent && trash.what === "subagent");
    const descendants = children.some((child) => child.parent !== ancestorId)
      ? await this.listSubagents(ancestorId, {})
      : [];
    const parentIds = new Set([ancestorId, ...descendants.map(({ id }) => id)]);
    return children
      .filter((child) => parentIds.has(child.parent))
      .map((child) => ({
        id: child.session,
        parentId: child.parent,
        label: child.trash.label,
        active: child.active,
      }));
  }

  /**
   * @param {string} parentId
   * @param {string} childId
   * @returns {Promise<string[]>} the ids of the restored sessions
   */
  async restoreSubagent(parentId, childId) {
    /** @type {{ sessions: string[] }[]} */
    const receipts = await this.enqueueEdit(() =>
      this.commandRunner.runOnSession("dsh-restore", parentId, [`--child=${childId}`]),
    );
    return receipts.flatMap((receipt) => receipt.sessions);
  }

  /**
   * Retires the catalog rows of `parentId` whose child session no longer exists.
   * @param {string} parentId
   * @returns {Promise<SubagentReceipt[]>}
   */
  retireAbsentRows(parentId) {
    return this.enqueueEdit(() =>
      this.commandRunner.runOnSession("dsh-retire", parentId, ["--absent", "--defer"]),
    );
  }

  /**
   * Retires the deferred catalog rows. Many agents can become idle at once, so calls are coalesced
   * until the pending run starts.
   */
  processQueue() {
    if (this.isQueueRunPending) return;
    this.isQueueRunPending = true;
    this.enqueueEdit(() => {
      this.isQueueRunPending = false;
      return this.commandRunner.runCommand("dsh-retire", ["--pending"]);
    }).catch((error) => this.ctx.logger.warn(`dsh-plumbing: ${error.message}`));
  }

  /**
   * @param {string} ancestorId
   * @param {ChildSelection} selection
   * @param {string} modeFlag
   * @returns {Promise<SubagentReceipt[]>}
   */
  runRemoveCommand(ancestorId, { flags, childIds }, modeFlag) {
    const allFlags = [modeFlag, ...flags];
    return this.commandRunner.runOnSession("dsh-rm-subagent", ancestorId, allFlags, childIds);
  }

  /**
   * Runs `edit` after all earlier edits have settled.
   * @template T
   * @param {() => Promise<T>} edit
   */
  enqueueEdit(edit) {
    const result = this.editQueue.then(edit);
    const ignoreOutcome = () => {};
    this.editQueue = result.then(ignoreOutcome, ignoreOutcome);
    return result;
  }
}
