// Titles, orders and removes the workspaces of a running DSH after a move or an import.

import { CommandError, formatValue } from "./commands.js";

/**
 * @typedef {object} WorkspaceUpdate an item of the `registry` request, specified in dsh-log(5)
 * @property {string} path
 * @property {boolean} [remove]
 * @property {string} [title]
 * @property {string | null} [before]
 */

/**
 * Calls `updateSessions`, which creates and empties workspaces, and then applies `updates`. They
 * also apply if DSH rejected one of the sessions.
 * @param {import("./dsh.js").Context} ctx
 * @param {unknown} updates
 * @param {() => Promise<void>} updateSessions
 */
export async function applyWorkspaceUpdates(ctx, updates, updateSessions) {
  if (!Array.isArray(updates) || !updates.every(isValidUpdate)) {
    throw new CommandError("usage", `invalid workspaces ${formatValue(updates)}`);
  }
  try {
    await updateSessions();
  } finally {
    const registry = ctx.get("workspaceRegistry");
    if (registry) for (const update of updates) await applyUpdate(registry, update);
  }
}

/** @param {any} update */
const isValidUpdate = (update) =>
  [update?.path, update?.title ?? "", update?.before ?? ""].every(
    (value) => typeof value === "string",
  );

/**
 * @param {any} registry
 * @param {WorkspaceUpdate} update
 */
async function applyUpdate(registry, { path, remove, title, before }) {
  /** @param {unknown} directory */
  const findWorkspace = (directory) =>
    registry.list().find((/** @type {{ path: string }} */ item) => item.path === directory);
  const workspace = findWorkspace(path);
  if (!workspace) return;
  if (remove) {
    if (workspace.sessionIds.length === 0) await registry.delete(workspace.id);
    return;
  }
  if (title && title !== workspace.title) await workspace.setTitle(title);
  await registry.insertBefore(workspace.id, findWorkspace(before)?.id);
}
