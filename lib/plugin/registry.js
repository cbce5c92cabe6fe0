// Updates the workspace and schedule lists, which a running DSH holds in memory, and the sidebar.

import { CommandError, formatValue, requireId } from "./commands.js";
import { probeMethods } from "./features.js";
import { reloadCache } from "./internals.js";

/** @typedef {import("./dsh.js").Context} Context */
/**
 * @typedef {object} RegistryUpdate an item of the `registry` request, specified in dsh-log(5)
 * @property {string} session
 * @property {boolean} [remove]
 * @property {string[]} [removeSchedules]
 * @property {string | null} [workspace]
 * @property {string[]} [lists]
 * @property {Record<string, { record?: { id?: string } }>} [schedules]
 */

const [PINNED_LIST, ARCHIVED_LIST] = ["pinnedSessionIds", "archivedSessionIds"];
const REGISTRY_METHODS = [
  ...["list", "create", "indexHeaders"],
  ...["pinSession", "unpinSession", "archiveSession", "unarchiveSession"],
];

/** @param {Context} ctx */
export const probeRegistry = (ctx) =>
  probeMethods(ctx, "workspaceRegistry", ...REGISTRY_METHODS) ??
  probeMethods(ctx, "sessionPersistence", "stat");

/** @param {Context} ctx */
export const probeSchedules = (ctx) =>
  probeMethods(ctx, "schedule", "getDomain", "serialize", "emitChanged") ??
  (ctx.get("schedule").runtime?.requestDrive ? undefined : "DSH has no schedule.runtime");

/**
 * Applies `updates`. Nothing changes if one is malformed or needs a disabled feature. If DSH
 * rejects one, the others are still applied.
 * @param {Context} ctx
 * @param {import("./features.js").FeatureSet} features
 * @param {RegistryUpdate[]} updates
 * @param {(sessionIds: string[]) => Promise<void>} refreshSessions
 */
export async function applyRegistryUpdates(ctx, features, updates, refreshSessions) {
  requireValidUpdates(updates);
  features.requireFeature("registry");
  if (updates.some(hasScheduleChanges)) features.requireFeature("schedules");
  const registry = ctx.get("workspaceRegistry");
  /** @type {unknown[]} */
  const errors = [];
  for (const update of updates) {
    await (update.remove ? removeSession(registry, update) : addSession(ctx, registry, update))
      // Tasks are added last, because DSH does not archive a session that has an active task.
      .then(() => (hasScheduleChanges(update) ? updateSchedules(ctx, update) : undefined))
      .catch((error) => errors.push(error));
  }
  await publishSessions(
    ctx,
    updates.filter((update) => !update.remove).map((update) => update.session),
  );
  await refreshSessions(updates.map((update) => update.session));
  if (errors.length > 0) throw errors[0];
}

/** @param {RegistryUpdate} update */
const hasScheduleChanges = ({ removeSchedules, schedules }) =>
  Boolean(removeSchedules?.length) || Object.keys(schedules ?? {}).length > 0;

/** @param {RegistryUpdate[]} updates */
function requireValidUpdates(updates) {
  if (!Array.isArray(updates)) {
    throw new CommandError("usage", `updates must be an array, got ${formatValue(updates)}`);
  }
  for (const update of updates) {
    requireId(update?.session, "session");
    const { removeSchedules = [], lists = [], workspace, schedules } = update;
    const isValid =
      Array.isArray(removeSchedules) &&
      typeof (workspace ?? "") === "string" &&
      Array.isArray(lists) &&
      lists.every((list) => list === PINNED_LIST || list === ARCHIVED_LIST) &&
      // DSH refuses to load a schedule file in which a key differs from its task's id.
      Object.entries(schedules ?? {}).every(([taskId, task]) => task?.record?.id === taskId);
    if (!isValid) throw new CommandError("usage", `invalid update ${formatValue(update)}`);
  }
}

/**
 * @param {any} registry
 * @param {RegistryUpdate} update
 */
async function removeSession(registry, { session }) {
  for (const workspace of registry.list()) await workspace.detachSession(session);
  await registry.unpinSession(session);
  await registry.unarchiveSession(session);
}

/**
 * @param {Context} ctx
 * @param {any} registry
 * @param {RegistryUpdate} update
 */
async function addSession(ctx, registry, { session, workspace: directory, lists = [] }) {
  const metadata = await ctx.get("sessionPersistence").stat(session);
  if (!metadata) throw new CommandError("not-found", `session ${session} has no log`);
  await registry.indexHeaders([metadata.header]);
  if (directory) {
    // `create` returns the workspace of `directory` if one exists.
    const target = await registry.create(directory);
    // DSH refuses to load a workspace file that lists one session twice, so detach it first.
    for (const workspace of registry.list()) {
      if (workspace.id !== target.id) await workspace.detachSession(session);
    }
    await target.attachSession(session);
  }
  if (lists.includes(ARCHIVED_LIST)) await registry.archiveSession(session);
  if (lists.includes(PINNED_LIST) && !registry.archivedSessionIds.includes(session)) {
    await registry.pinSession(session);
  }
}

/**
 * @param {Context} ctx
 * @param {RegistryUpdate} update
 */
function updateSchedules(ctx, { removeSchedules = [], schedules }) {
  return editTasks(ctx, async (tasks) => {
    for (const taskId of removeSchedules) await tasks.delete(taskId);
    for (const [taskId, task] of Object.entries(schedules ?? {})) {
      if (!tasks.get(taskId)) await tasks.put(taskId, task);
    }
  });
}

/**
 * Calls `editTable` with DSH's table of schedules, while no other change or delivery runs.
 * @param {Context} ctx
 * @param {(tasks: any) => Promise<void>} editTable
 */
export function editTasks(ctx, editTable) {
  const service = ctx.get("schedule");
  return service.serialize(async () => {
    await editTable((await service.getDomain()).table("tasks"));
    service.emitChanged();
    service.runtime.requestDrive();
  });
}

/**
 * Sends the current sidebar rows of the sessions in `sessionIds` to the pages. DSH does that itself
 * for an open session.
 * @param {Context} ctx
 * @param {string[]} sessionIds
 */
export async function publishSessions(ctx, sessionIds) {
  const controller = ctx.get("sessionController");
  const closedIds = new Set(sessionIds.filter((sessionId) => !ctx.agents.get(sessionId)));
  if (!controller || closedIds.size === 0) return;
  for (const sessionId of closedIds) await reloadCache(ctx, sessionId);
  const { signal } = new AbortController();
  const { items } = await controller.list({}, signal);
  for (const summary of items) {
    const { sessionId } = summary;
    if (!closedIds.has(sessionId)) continue;
    // A session without a cache record has no title in the list, so it is read from the log.
    if (!summary.projections?.values.title) {
      const block = await controller.projections({ sessionId }, signal).catch(() => undefined);
      if (block?.values) summary.projections = { ...block, kind: "cached" };
    }
    if (ctx.agents.get(sessionId)) continue;
    // A page keeps the cwd of a row that it already has.
    ctx.emit("api-session/removed", sessionId);
    ctx.emit("api-session/added", summary);
  }
}
