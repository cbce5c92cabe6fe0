// Spawns the dsh-plumbing commands, with an argument list and no shell.

import { spawn } from "node:child_process";
import { once } from "node:events";
import path from "node:path";
import { Readable } from "node:stream";
import { text as readText } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { inspect } from "node:util";

/** An error whose `cause` is one of those that `--json-errors` reports. */
export class CommandError extends Error {
  /**
   * @param {string} cause
   * @param {string} message
   */
  constructor(cause, message) {
    super(message);
    this.cause = cause;
  }
}

/**
 * Formats an untrusted `value` for an error message: on one line, with long strings truncated.
 * @param {unknown} value
 */
export function formatValue(value) {
  return inspect(value, { depth: 0, maxStringLength: 80, breakLength: Infinity, compact: true });
}

/**
 * Checks the syntax of an id from a request or from the model. The commands check that it exists.
 * @param {unknown} value
 * @param {string} fieldName
 * @returns {string}
 */
export function requireId(value, fieldName) {
  if (typeof value === "string" && /^[^\0]{1,1024}$/.test(value)) return value;
  throw new CommandError("usage", `${fieldName} must be an id, got ${formatValue(value)}`);
}

/** @param {object[]} records */
function* serializeRecords(records) {
  for (const record of records) yield `${JSON.stringify(record)}\n`;
}

/**
 * @param {Readable} stream NDJSON
 * @param {number} skipCount the number of leading lines to discard without parsing
 */
async function readRecords(stream, skipCount) {
  const records = [];
  for await (const line of readLines(stream)) if (skipCount-- <= 0) records.push(JSON.parse(line));
  return records;
}

/**
 * Splits `stream` at "\n" only. Node's readline also splits at U+2028, which JSON does not escape.
 * @param {Readable} stream
 */
export async function* readLines(stream) {
  let partialLine = "";
  for await (const chunk of stream.setEncoding("utf8")) {
    const [firstSegment, ...otherSegments] = chunk.split("\n");
    const lines = [partialLine + firstSegment, ...otherSegments];
    partialLine = lines.pop();
    yield* /** @type {string[]} */ (lines);
  }
}

export class CommandRunner {
  /**
   * @param {import("./dsh.js").Context} ctx
   * @param {string | undefined} sessionsRoot
   * @param {string} [binDirectory] defaults to the directory of commands in the npm package
   */
  constructor(ctx, sessionsRoot, binDirectory = fileURLToPath(new URL("bin", import.meta.url))) {
    this.ctx = ctx;
    this.sessionsRoot = sessionsRoot ?? ctx.dshHomePath("sessions");
    this.binDirectory = binDirectory;
  }

  /**
   * Runs `command` on a session. `sessionId` is passed as `@`, through the environment, so that it
   * is never parsed as a prefix, a path or a flag.
   * @template Record
   * @param {string} command
   * @param {string} sessionId
   * @param {string[]} flags
   * @param {string[]} [operands]
   * @param {object[]} [inputRecords] stdin, for `--stdin`
   * @returns {Promise<Record[]>}
   */
  async runOnSession(command, sessionId, flags, operands = [], inputRecords = []) {
    const { agents, sessions } = this.ctx;
    // The commands read the logs on disk, which lack the buffered events of open sessions.
    await Promise.allSettled(agents.list().map((agent) => sessions.flush(agent.session)));
    return this.runCommand(command, [...flags, "--", "@", ...operands], sessionId, inputRecords);
  }

  /**
   * Returns the output records of `command`, or throws a `CommandError` if it fails.
   * @template Record
   * @param {string} command
   * @param {string[]} args
   * @param {string} [sessionId] the session that `@` in `args` refers to
   * @param {object[]} [input] stdin: records if `args` has `--stdin`, otherwise the log of a
   *   filter, of whose output only the appended events are returned
   * @returns {Promise<Record[]>}
   */
  async runCommand(command, args, sessionId, input = []) {
    const homeFlags = ["--home", this.ctx.dshHomePath(), "--root", this.sessionsRoot];
    const executablePath = path.join(this.binDirectory, command);
    const child = spawn(executablePath, ["--json-errors", ...homeFlags, ...args], {
      env: { ...process.env, DSH_SESSION_ID: sessionId },
      windowsHide: true,
    });
    // Write errors are ignored: a command that closes stdin early reports the reason on stderr.
    Readable.from(serializeRecords(input)).pipe(child.stdin.on("error", () => {}));
    const closeEvent = once(child, "close").catch(() => {
      throw new CommandError("missing", `cannot run ${executablePath}; reinstall dsh-plumbing`);
    });
    const [[exitCode, signal], records, stderr] = await Promise.all([
      closeEvent,
      readRecords(child.stdout, args.includes("--stdin") ? 0 : input.length),
      readText(child.stderr),
    ]);
    // A `recovery` record describes an earlier, interrupted command.
    if (exitCode === 0) return records.filter((record) => record.kind !== "recovery");
    const jsonLines = stderr.split("\n").filter((line) => line.startsWith("{"));
    const error = jsonLines.map((line) => JSON.parse(line)).find((diagnostic) => diagnostic.cause);
    if (!error) {
      const reason = signal ? `was killed by ${signal}` : `exited with status ${exitCode}`;
      throw new CommandError("failed", `${command} ${reason}`);
    }
    // The caller already knows the session, so its id prefix is redundant.
    throw new CommandError(error.cause, error.message.replace(`${sessionId}: `, ""));
  }
}
