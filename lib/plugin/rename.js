// On Windows, a rename fails while another handle, such as a virus scanner's, has the target open.

import { setTimeout } from "node:timers/promises";

import { CommandError } from "./commands.js";

const TRANSIENT_ERROR_CODES = ["EACCES", "EBUSY", "EPERM"];
const RETRY_DELAY_MS = 20;
const MAX_RETRY_COUNT = 100;

/**
 * Repeats `attempt` while its `renameSync` fails for that reason, and finally throws `busy`. The
 * delay is asynchronous, because the handle may belong to a reader in this process.
 * @param {() => unknown} attempt must be safe to repeat up to its rename
 */
export async function retryRename(attempt) {
  for (let retryCount = 0; ; retryCount++) {
    try {
      return attempt();
    } catch (error) {
      const { code = "", syscall, message } = /** @type {NodeJS.ErrnoException} */ (error);
      const isTransient = syscall === "rename" && TRANSIENT_ERROR_CODES.includes(code);
      if (process.platform !== "win32" || !isTransient) throw error;
      if (retryCount === MAX_RETRY_COUNT) {
        throw new CommandError("busy", `another program has the file open (${message})`);
      }
    }
    await setTimeout(RETRY_DELAY_MS);
  }
}
