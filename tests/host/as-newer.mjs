// A DSH plugin that makes DSH 0.2.1 lack capabilities, as later releases do.
//
// `config.listPath` is a JSON array of the capabilities to remove, which is read at each access. A
// `service.member` is removed only for the dsh-plumbing plugin, because DSH itself still needs it.
// `parentSession` is removed from the header of each new fork that is not a subagent.
import fs from "node:fs";

const MEMBERS_BY_SERVICE = {
  agents: ["resume"],
  commands: ["register"],
  connection: ["admit", "requestRejection"],
  jobs: ["list"],
  schedule: ["getDomain"],
  sessionController: ["fork"],
  sessionPersistence: ["locate", "tracker"],
  sessionProjectionCache: ["table"],
  sessionProjections: ["register", "registrations"],
  subagents: ["drainChildren"],
  tokenMeter: ["states"],
  tools: ["register"],
  webServer: ["register"],
  workspaceRegistry: ["indexHeaders"],
};

export const name = "as-newer";
export const inject = Object.keys(MEMBERS_BY_SERVICE);

function isCalledByPlugin() {
  const frames = new Error().stack.split("\n").filter((frame) => /\.m?js:\d/.test(frame));
  const caller = frames.find((frame) => !/as-newer|\/cordis\//.test(frame));
  return /\/dsh-plumbing\/\w+\.js/.test(caller);
}

export function apply(ctx, { listPath }) {
  const isRemoved = (capability) => JSON.parse(fs.readFileSync(listPath)).includes(capability);
  for (const [service, members] of Object.entries(MEMBERS_BY_SERVICE)) {
    for (const member of members) {
      let owner = ctx[service];
      while (!Object.hasOwn(owner, member)) owner = Object.getPrototypeOf(owner);
      const { value } = Object.getOwnPropertyDescriptor(owner, member);
      Object.defineProperty(owner, member, {
        configurable: true,
        get: () => (isCalledByPlugin() && isRemoved(`${service}.${member}`) ? undefined : value),
        set(newValue) {
          Object.defineProperty(this, member, {
            value: newValue,
            writable: true,
            configurable: true,
          });
        },
      });
    }
  }

  // This wrapper is installed after the plugin's, so that the plugin sees the changed options.
  ctx.once("agent/created", () => {
    const { value: create } =
      Object.getOwnPropertyDescriptor(ctx.agents, "create") ??
      Object.getOwnPropertyDescriptor(Object.getPrototypeOf(ctx.agents), "create");
    function createWithoutParent(options) {
      const { parentSession, ...meta } = options.meta ?? {};
      if (!parentSession || meta.origin === "subagent" || !isRemoved("parentSession")) {
        return create.call(this, options);
      }
      const parentSource = isRemoved("parentSource") ? undefined : { sessionId: parentSession };
      return create.call(this, { ...options, meta, parentSource });
    }
    Object.defineProperty(ctx.agents, "create", { value: createWithoutParent, configurable: true });
  });
  ctx.provide("asNewer", {});
}
