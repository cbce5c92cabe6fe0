// Tracks which features this DSH supports. A missing capability disables only its own feature.

import { CommandError } from "./commands.js";

/** @typedef {() => string | undefined} Probe returns why its feature is disabled, if it is */

/**
 * Returns why a feature is disabled if `service` lacks one of the `methods`.
 * @param {import("./dsh.js").Context} ctx
 * @param {string} service
 * @param {string[]} methods
 */
export function probeMethods(ctx, service, ...methods) {
  const instance = ctx.get(service);
  if (!instance) return `DSH has no ${service} service`;
  const missingMethod = methods.find((method) => typeof instance[method] !== "function");
  return missingMethod && `DSH has no ${service}.${missingMethod}`;
}

export class FeatureSet {
  /** @type {Map<string, string>} */
  setupErrorsByName = new Map();
  /** Called when the result of `listStatuses` may have changed. */
  onChange = () => {};

  /** @param {Record<string, Probe>} probesByName run at each use, because services start and stop */
  constructor(probesByName) {
    this.probesByName = probesByName;
  }

  /**
   * Runs `setup` if the feature's probe passes. An exception disables only that feature.
   * @param {string} name
   * @param {() => unknown} setup
   */
  async startFeature(name, setup) {
    this.setupErrorsByName.delete(name);
    try {
      if (!this.findDisabledReason(name)) await setup();
    } catch (error) {
      this.setupErrorsByName.set(name, /** @type {Error} */ (error).message);
    }
    const reason = this.findDisabledReason(name);
    if (reason) console.error(`dsh-plumbing: feature ${name} is disabled: ${reason}`);
    this.onChange();
  }

  /** @param {string} name */
  findDisabledReason(name) {
    try {
      return this.setupErrorsByName.get(name) ?? this.probesByName[name]();
    } catch (error) {
      return /** @type {Error} */ (error).message;
    }
  }

  /**
   * @param {string} name
   * @param {string} [cause] of the error that is thrown if the feature is disabled
   */
  requireFeature(name, cause = "unsupported") {
    const reason = this.findDisabledReason(name);
    if (!reason) return;
    this.onChange();
    throw new CommandError(cause, `the plugin's feature ${name} is disabled: ${reason}`);
  }

  /** @returns {Record<string, { enabled: boolean, reason?: string }>} */
  listStatuses() {
    return Object.fromEntries(
      Object.keys(this.probesByName).map((name) => {
        const reason = this.findDisabledReason(name);
        return [name, { enabled: !reason, reason }];
      }),
    );
  }
}
