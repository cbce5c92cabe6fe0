// Mounts tests/host/as-newer.mjs, and removes capabilities from the page as it does from the host.

import fs from "node:fs";
import path from "node:path";

/** What DSH 0.2.2 or 0.2.3 lacks. `directSlotChildren` stands for a wrapper around slot entries. */
export const REMOVED_IN_NEWER_DSH = [
  ...["subagents.drainChildren", "connection.requestRejection", "parentSession", "parentSource"],
  ...["useAnchoredPosition", "directSlotChildren"],
];

/** Returns the rows of a host patch that remove the capabilities listed in `listPath`. */
export const buildNewerPatch = (listPath) => [
  {
    insert: [
      {
        id: "as-newer",
        name: path.join(import.meta.dirname, "../host/as-newer.mjs"),
        config: { listPath },
      },
    ],
  },
  { id: "dsh-plumbing", inject: ["asNewer"] },
  // DSH 0.2.1 refuses the inherited delivery rows of a fork that has no `parentSession`.
  { id: "session-log-deepseek", disabled: true },
];

/** Runs in the page: wraps the `factory` of the plugin's client script. */
function wrapFactory(factory, load) {
  const isRemoved = (name) => globalThis.removedCapabilities.includes(name);
  const omitRemoved = (object) =>
    new Proxy(
      { ...object },
      { get: (target, name) => (isRemoved(name) ? undefined : target[name]) },
    );
  const plugin = factory((name) => omitRemoved(load(name)));
  const { createElement } = load("react");
  const wrapEntry = (component) => (props) => {
    const entry = createElement(component, omitRemoved(props));
    const wrapperProps = { "data-slot-item": "", style: { display: "contents" } };
    return isRemoved("directSlotChildren") ? createElement("div", wrapperProps, entry) : entry;
  };
  const applyPlugin = (ctx) => {
    const slots = {
      inject: (name, setup) => ctx.slots.inject(name, setup),
      register: (entry, component) => ctx.slots.register(entry, wrapEntry(component)),
    };
    const remote = isRemoved("remote.$on") ? {} : ctx.remote;
    const { locale, sessions } = ctx;
    const on = isRemoved("ctx.on") ? undefined : (name, listener) => ctx.on(name, listener);
    plugin.apply({ locale, remote, sessions, slots, on, effect: (setup) => ctx.effect(setup) });
  };
  return { inject: plugin.inject, apply: applyPlugin };
}

/** Makes the client script that is installed in `home` obey `globalThis.removedCapabilities`. */
export function patchClientScript(home) {
  const scriptPath = path.join(home, "profiles/web/node_modules/dsh-plumbing/client.js");
  const script = fs
    .readFileSync(scriptPath, "utf8")
    .replace("factory(load) {", () => `factory: (load) => (${wrapFactory})((load) => {`)
    .replace(/\} \}\);\n$/, "}, load) });\n");
  fs.rmSync(scriptPath);
  fs.writeFileSync(scriptPath, script);
}
