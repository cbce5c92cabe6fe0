// The entry point of the plugin in the DSH host process. All log semantics are in the commands.

import { registerProjections, RewriteTracker } from "./changes.js";
import { ChannelConnection } from "./channel.js";
import { CommandRunner } from "./commands.js";
import { ContextService } from "./context.js";
import { FeatureSet, probeMethods } from "./features.js";
import { ForkService } from "./forks.js";
import { probeRewrite } from "./internals.js";
import { probeRegistry, probeSchedules } from "./registry.js";
import { SessionReleaser } from "./release.js";
import { getDirectories, HostReporter } from "./report.js";
import { RestoreService } from "./restores.js";
import { probeRoutes, registerRoutes } from "./routes.js";
import { registerSlashCommands } from "./slash-commands.js";
import { serveSocket } from "./socket.js";
import { SubagentService } from "./subagents.js";
import { registerTools } from "./tools.js";
import { TurnService } from "./turns.js";

export const name = "dsh-plumbing";
/** Every feature needs these services. The others are optional. */
export const inject = ["agents", "dshHomePath", "sessionPersistence", "sessions"];

/** @param {import("./dsh.js").Context} ctx */
function defineFeatures(ctx) {
  return new FeatureSet({
    channel: () => probeMethods(ctx, "sessionPersistence", "locate"),
    rewrite: () => probeRewrite(ctx),
    release: () =>
      probeMethods(ctx, "agents", "create", "resume") ??
      (ctx.get("jobs") && probeMethods(ctx, "jobs", "list")),
    registry: () => probeRegistry(ctx),
    schedules: () => probeSchedules(ctx),
    forks: () => undefined,
    tools: () => probeMethods(ctx, "tools", "register"),
    commands: () => probeMethods(ctx, "commands", "register"),
    routes: () => probeRoutes(ctx),
    projections: () => probeMethods(ctx, "sessionProjections", "register"),
    report: () => undefined,
  });
}

/**
 * @param {import("./dsh.js").Context} ctx
 * @param {{ bin?: string } | undefined} config `bin` is the commands' directory, set by dsh-setup
 */
export async function apply(ctx, config) {
  const features = defineFeatures(ctx);
  const reporter = new HostReporter(ctx, features);
  const commandRunner = new CommandRunner(ctx, getDirectories(ctx).sessions, config?.bin);
  const subagentService = new SubagentService(ctx, commandRunner);
  const rewriteTracker = new RewriteTracker(ctx);
  const forkService = new ForkService(ctx, commandRunner);
  const restoreService = new RestoreService(commandRunner);
  const turnService = new TurnService(ctx, commandRunner, forkService, restoreService);
  const contextService = new ContextService(commandRunner, restoreService);
  const releaser = new SessionReleaser(ctx);

  features.startFeature("forks", () => forkService.registerListeners());
  features.startFeature("release", () => releaser.interceptAgents());
  ctx.inject(["sessionProjections"], (scope) =>
    features.startFeature("projections", () => registerProjections(scope)),
  );
  ctx.inject(["tools"], (scope) =>
    features.startFeature("tools", () => registerTools(scope, subagentService)),
  );
  ctx.inject(["commands"], (scope) =>
    features.startFeature("commands", () =>
      registerSlashCommands(scope, turnService, restoreService),
    ),
  );
  ctx.inject(["webServer", "connection"], (scope) =>
    features.startFeature("routes", () =>
      registerRoutes(scope, { turnService, contextService, subagentService, rewriteTracker }),
    ),
  );
  await features.startFeature("channel", async () => {
    const services = { ctx, features, releaser, rewriteTracker };
    reporter.socketPath = await serveSocket(ctx, (socket) =>
      new ChannelConnection(services, socket).serveRequests(),
    );
  });
  await features.startFeature("report", () => reporter.startReporting());

  subagentService.processQueue();
  ctx.on("agent/status", ({ status }) => {
    if (status === "idle") subagentService.processQueue();
  });
}
