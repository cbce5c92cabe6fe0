// Updates the page after a log rewrite or a reconnection. No other page module uses DSH's private
// fields. Without them, DSH's subagent dropdown and meter stay stale until the page is reloaded.

import { createStore, requestJson, runIsolated, useEffect, useState } from "./host.js";

/** @typedef {Record<string, { stamp: string, isGone: boolean, erasureStamp?: string }>} RewritesBySessionId */

const REFRESH_DEBOUNCE_MS = 30;
const HOME_POLL_INTERVAL_MS = 1500;

/** The latest rewrite of each session. */
export const rewriteStore = createStore(/** @type {RewritesBySessionId} */ ({}));
/** Incremented whenever an agent starts or stops, or a log is rewritten. */
export const activityCounter = createStore(0);
/** Incremented at each connection, before which the page may have missed any change. */
export const connectionCounter = createStore(0);
/** Changes with every command that changes the home. */
export const homeStampStore = createStore("");

/** @type {any} */
let dshSessions;
let resetCaches = () => {};
let refreshQueue = Promise.resolve();

/**
 * Fetches and applies the latest rewrites, after any refresh in progress. Never rejects.
 * @param {boolean} [isPoll] if set, `activityCounter` is incremented only if the home has changed
 */
export function refreshRewrites(isPoll = false) {
  const fetchRewrites = async () => {
    /** @type {{ sessions: RewritesBySessionId, homeStamp: string }} */
    const { sessions, homeStamp } = await requestJson("dsh-plumbing/changes");
    const oldSessions = rewriteStore.getValue();
    // A restarted DSH lists none of the earlier rewrites.
    const changedIds = Object.keys({ ...oldSessions, ...sessions }).filter(
      (id) => sessions[id]?.stamp !== oldSessions[id]?.stamp,
    );
    for (const id of changedIds) {
      runIsolated(() => (sessions[id]?.isGone ? disableComposer(id) : reloadProjections(id)));
    }
    const isErased = (/** @type {string} */ id) =>
      sessions[id]?.erasureStamp !== oldSessions[id]?.erasureStamp;
    runIsolated(() => dropErasedText(changedIds.filter(isErased)));
    if (changedIds.length > 0) rewriteStore.setValue(sessions);
    if (isPoll && changedIds.length === 0 && homeStamp === homeStampStore.getValue()) return;
    homeStampStore.setValue(homeStamp);
    activityCounter.setValue(activityCounter.getValue() + 1);
  };
  return (refreshQueue = refreshQueue.then(fetchRewrites).catch(() => {}));
}

/** Polls for commands that notify no page, while the calling component is mounted. */
export function useHomePolling() {
  useEffect(() => {
    const intervalId = setInterval(refreshRewrites, HOME_POLL_INTERVAL_MS, true);
    return () => clearInterval(intervalId);
  }, []);
}

/**
 * Holds the error of an edit until a later command changes the home.
 * @returns {[Error | null, (error: Error | null) => void]}
 */
export function useEditError() {
  const [failure, setFailure] = useState({ error: /** @type {Error | null} */ (null), stamp: "" });
  return [
    homeStampStore.useValue() === failure.stamp ? failure.error : null,
    (error) => setFailure({ error, stamp: homeStampStore.getValue() }),
  ];
}

/** @param {any} ctx */
export function subscribeToRewrites(ctx) {
  dshSessions = ctx.sessions;
  resetCaches = () => ctx.emit("connection/reset");
  let timerId = 0;
  const scheduleRefresh = () => {
    window.clearTimeout(timerId);
    timerId = window.setTimeout(() => refreshRewrites(), REFRESH_DEBOUNCE_MS);
  };
  ctx.effect(() => {
    window.addEventListener("focus", scheduleRefresh);
    return () => window.removeEventListener("focus", scheduleRefresh);
  });
  runIsolated(() =>
    ctx.on("connection/reset", () => {
      connectionCounter.setValue(connectionCounter.getValue() + 1);
      scheduleRefresh();
    }),
  );
  ctx.remote.$on("api-session/status", scheduleRefresh);
  ctx.remote.$on("api-session/removed", scheduleRefresh);
}

/**
 * Makes DSH fetch the events of `sessionIds` again, and its cached file diffs and schedules.
 * @param {string[]} sessionIds
 */
function dropErasedText(sessionIds) {
  for (const id of sessionIds) dshSessions.manager?.sessions?.get(id)?.resync?.();
  if (sessionIds.length > 0) resetCaches();
}

/**
 * Returns the seq of the oldest event that the page has loaded, if DSH exposes it.
 * @param {string} sessionId
 * @returns {number | undefined}
 */
export const getOldestLoadedSeq = (sessionId) =>
  dshSessions?.manager?.sessions?.get(sessionId)?.baseSeq;

/** @type {(sessionId: string, seq: number) => void} */
export const loadHistoryThrough = (sessionId, seq) =>
  dshSessions?.manager?.sessions?.get(sessionId)?.loadThrough?.(seq);

/**
 * DSH disables the composer of a removed session, but treats a removed subagent as only inactive.
 * @param {string} sessionId
 */
export function disableComposer(sessionId) {
  const session = dshSessions?.manager?.sessions?.get(sessionId);
  if (!session) return;
  session.removed = true;
  session.notifier?.markDirty();
}

/**
 * Clears the `removed` flag of a restored session, and makes DSH fetch its projections again.
 * @param {string} sessionId
 */
function reloadProjections(sessionId) {
  const { manager } = dshSessions;
  const session = manager?.sessions?.get(sessionId);
  if (session?.removed) {
    session.removed = false;
    manager.projectionStores?.set(sessionId, session.projections);
    session.notifier?.markDirty();
  }
  // The history of a session that was deleted when the page opened it has failed to load.
  if (session?.openState === "error") session.resync?.();
  const store = manager?.projectionStores?.get(sessionId);
  // The dropdown takes a subagent's title and tokens from the session list, which lacks a restored one.
  const summary = dshSessions.list?.getSnapshot?.().byId?.[sessionId];
  if (!store || !summary?.title) dshSessions.refresh?.();
  if (!store) return;
  // DSH replaces an uncached value only if the new seq is higher, and a rewrite changes no seq.
  for (const row of store.rows?.values() ?? []) row.kind = "cached";
  manager.projectionLoads?.delete(sessionId);
  dshSessions.refreshProjections?.(sessionId);
}
