// Reads and erases the text that DSH holds outside its logs: jobs, file diffs and schedules. The
// commands decide what to erase. A missing private field of DSH makes a request fail with `busy`.

import fs from "node:fs/promises";
import { isDeepStrictEqual } from "node:util";

import { CommandError } from "./commands.js";
import { editTasks } from "./registry.js";

/** @typedef {import("./dsh.js").Context} Context */
/** @typedef {{ id: string, fields: Record<string, string>, output: [number, string][] }} JobTexts */
/**
 * @typedef {object} EraseRequest the channel's `erase` request, specified in dsh-log(5)
 * @property {JobTexts[]} redactedJobs
 * @property {string[]} erasedJobIds
 * @property {string[]} diffSessionIds
 * @property {{ id: string, expected: object, replacement: object | null }[]} schedules
 */

const REDACTION_MARKER = "[erased]";
const JOB_TEXT_FIELDS = ["label", "detail", "result", "killReason", "progress"];

/** @type {WeakSet<object>} the jobs whose output is discarded */
const erasedJobs = new WeakSet();

/** @param {string} field */
const createIncompatibleError = (field) =>
  new CommandError("busy", `cannot erase from memory: DSH has no compatible ${field}; quit DSH`);

/**
 * @param {Context} ctx
 * @returns {Map<string, any>}
 */
function getJobStore(ctx) {
  const service = ctx.get("jobs");
  if (!service) return new Map();
  /** @param {any} job */
  const isCompatible = (job) => job.state && job.spillPaths && Array.isArray(job.ring?.chunks);
  if (service.store instanceof Map && service.store.values().every(isCompatible)) {
    return service.store;
  }
  throw createIncompatibleError("jobs.store");
}

/** @type {(job: any, field: string) => Record<string, unknown>} */
const getFieldOwner = (job, field) => (field === "progress" ? job.state : job);

/**
 * Returns the object that records the file diffs of `sessionId`. The service keeps these in a
 * private map, so this observes its lookup. That is synchronous, so no other code is affected.
 * @param {Context} ctx
 * @param {string} sessionId
 */
function findDiffRecorder(ctx, sessionId) {
  const service = ctx.get("workspaceChanges");
  if (!service) return undefined;
  const originalGet = Map.prototype.get;
  /** @type {any[]} */
  const results = [];
  Map.prototype.get = function (key) {
    const value = originalGet.call(this, key);
    if (key === sessionId) results.push(value);
    return value;
  };
  try {
    service.summary?.(sessionId, -1);
  } finally {
    Map.prototype.get = originalGet;
  }
  const recorder = results.at(-1);
  const isCompatible = recorder
    ? recorder.records instanceof Map && recorder.enqueue && "scratch" in recorder
    : results.length > 0;
  if (!isCompatible) throw createIncompatibleError("workspaceChanges");
  return recorder;
}

/**
 * Returns the jobs and the diff directories of the sessions `sessionIds`, or of all if it is null.
 * @param {Context} ctx
 * @param {string[] | null} sessionIds
 */
export async function inspectMemory(ctx, sessionIds) {
  const openIds = ctx.agents
    .list()
    .map((agent) => agent.id)
    .filter((id) => !sessionIds || sessionIds.includes(id));
  if (openIds.length === 0) return {};
  const jobs = [...getJobStore(ctx).values()]
    .filter((job) => !sessionIds || openIds.includes(job.owner?.id))
    .map((job) => ({
      id: job.id,
      isErased: erasedJobs.has(job),
      fields: Object.fromEntries(
        JOB_TEXT_FIELDS.flatMap((field) => {
          const text = getFieldOwner(job, field)[field];
          return typeof text === "string" ? [[field, text.toWellFormed()]] : [];
        }),
      ),
      output: job.ring.chunks.map((/** @type {any} */ { at, text }) => [at, text.toWellFormed()]),
      spillPaths: job.spillPaths.filter(Boolean),
    }));
  /** @type {Record<string, string>} */
  const diffDirectories = {};
  for (const id of openIds) {
    const directory = await findDiffRecorder(ctx, id)?.scratch?.catch(() => undefined);
    if (directory) diffDirectories[id] = directory;
  }
  return { jobs, diffDirectories };
}

/**
 * @param {Context} ctx
 * @param {import("./features.js").FeatureSet} features
 * @param {EraseRequest} request
 */
export async function eraseMemory(ctx, features, request) {
  const { redactedJobs, erasedJobIds, diffSessionIds, schedules } = request;
  const runningId = diffSessionIds.find((id) => ctx.agents.get(id)?.status === "running");
  if (runningId) {
    throw new CommandError("busy", `a turn is running in session ${runningId}; wait for it to end`);
  }
  if (schedules.length > 0) {
    features.requireFeature("schedules", "busy");
    await editTasks(ctx, (tasks) => changeTasks(tasks, schedules));
  }
  for (const texts of redactedJobs) redactJob(getJobStore(ctx).get(texts.id), texts);
  for (const id of erasedJobIds) eraseJob(getJobStore(ctx).get(id));
  for (const id of [...redactedJobs.map((texts) => texts.id), ...erasedJobIds]) publishJob(ctx, id);
  for (const id of diffSessionIds) await discardDiffs(findDiffRecorder(ctx, id));
}

/**
 * @param {any} tasks DSH's table of schedules
 * @param {EraseRequest["schedules"]} changes
 */
async function changeTasks(tasks, changes) {
  for (const { id, expected } of changes) {
    if (!isDeepStrictEqual(JSON.parse(JSON.stringify(tasks.get(id) ?? null)), expected)) {
      throw new CommandError("busy", `schedule ${id} changed after it was read`);
    }
  }
  for (const { id, replacement } of changes) {
    await (replacement ? tasks.put(id, replacement) : tasks.delete(id));
  }
}

/**
 * A chunk keeps its offset and size, because readers of the output hold offsets.
 * @param {any} job `undefined` if DSH has removed it
 * @param {JobTexts} texts
 */
function redactJob(job, { fields, output }) {
  if (!job) return;
  for (const field of JOB_TEXT_FIELDS) {
    const owner = getFieldOwner(job, field);
    if (field in fields && owner[field] !== undefined) owner[field] = fields[field];
  }
  const textsByOffset = new Map(output);
  for (const chunk of job.ring.chunks) chunk.text = textsByOffset.get(chunk.at) ?? chunk.text;
}

/**
 * Replaces the texts of `job`, and discards its past and future output. It continues to run.
 * @param {any} job `undefined` if DSH has removed it
 */
function eraseJob(job) {
  if (!job) return;
  erasedJobs.add(job);
  for (const field of JOB_TEXT_FIELDS) {
    const owner = getFieldOwner(job, field);
    /** @type {(text: unknown) => unknown} */
    const redactText = (text) => (typeof text === "string" ? REDACTION_MARKER : text);
    let value = redactText(owner[field]);
    Object.defineProperty(owner, field, {
      get: () => value,
      set(text) {
        value = redactText(text);
      },
    });
  }
  for (const chunk of job.ring.chunks) chunk.text = "";
  job.ring.append = () => false;
  // A running job can still create a spill file.
  const removeSpillFiles = () =>
    Promise.allSettled(
      job.spillPaths
        .splice(0)
        .filter(Boolean)
        .map((/** @type {string} */ path) => fs.rm(path)),
    );
  job.settled?.then(removeSpillFiles);
}

/**
 * Makes the pages fetch the label of job `id` again.
 * @param {Context} ctx
 * @param {string} id
 */
function publishJob(ctx, id) {
  const [service, job] = [ctx.get("jobs"), getJobStore(ctx).get(id)];
  if (job && service.view) service.emit?.({ type: "progress", job: service.view(job) }, job.owner);
}

/**
 * Deletes the copies of edited files. The next turn creates a new directory.
 * @param {any} recorder `undefined` if the session was closed
 */
async function discardDiffs(recorder) {
  /** @type {unknown} */
  let failure;
  // The recorder's queue only logs an error.
  await recorder?.enqueue(async () => {
    const directory = await recorder.scratch;
    recorder.records.clear();
    Object.assign(recorder, { scratch: undefined, repository: null });
    if (!directory) return;
    await fs.rm(directory, { recursive: true, force: true }).catch((error) => (failure = error));
  });
  if (failure) throw failure;
}
