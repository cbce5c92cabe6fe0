// The HTTP routes of the two plugins that this one replaces. Each requires DSH's login.

import { CommandError, requireId } from "./commands.js";
import { probeMethods } from "./features.js";
import { ALL_CHILDREN, getIdsByStatus, selectChild } from "./subagents.js";

/** @typedef {import("node:http").IncomingMessage} Request */
/** @typedef {(cause: string, message: string) => [status: number, error: unknown]} ErrorMapper */
/** @typedef {(input: Record<string, unknown>) => Promise<object>} RouteHandler */

const MAX_BODY_BYTES = 64 << 10;

/** @type {ErrorMapper} */
function mapTurnError(cause, message) {
  /** @type {Record<string, [number, string]>} */
  const responsesByCause = {
    usage: [400, "INVALID_REQUEST"],
    method: [405, "INVALID_REQUEST"],
    "not-found": [409, "TARGET_NOT_FOUND"],
    busy: [423, "AGENT_BUSY"],
    failed: [500, "INTERNAL"],
    missing: [500, "INTERNAL"],
  };
  const [status, code] = responsesByCause[cause] ?? [409, "NOT_DELETABLE"];
  return [status, { code, message }];
}

/** @type {ErrorMapper} */
function mapSubagentError(cause, message) {
  /** @type {Record<string, number>} */
  const statusesByCause = {
    usage: 400,
    "not-found": 400,
    "not-yours": 403,
    method: 405,
    busy: 423,
    failed: 500,
    missing: 500,
  };
  return [statusesByCause[cause] ?? 409, message];
}

/** @param {import("./dsh.js").Context} ctx */
export function probeRoutes(ctx) {
  return (
    probeMethods(ctx, "webServer", "register") ??
    (probeMethods(ctx, "connection", "requestRejection") &&
      probeMethods(ctx, "connection", "admit"))
  );
}

/**
 * Returns the HTTP status with which to reject `request`, unless DSH's owner sent it.
 * @param {import("./dsh.js").Context["connection"]} connection
 * @param {Request} request
 */
function findRejectionStatus(connection, request) {
  if (!connection.admit) {
    return connection.requestRejection ? connection.requestRejection(request) : 503;
  }
  const { peer, rejection } = connection.admit(request);
  return rejection ?? (peer?.principal?.kind === "owner" ? undefined : 403);
}

/**
 * @param {import("./dsh.js").Context} ctx
 * @param {object} services
 * @param {import("./turns.js").TurnService} services.turnService
 * @param {import("./context.js").ContextService} services.contextService
 * @param {import("./subagents.js").SubagentService} services.subagentService
 * @param {import("./changes.js").RewriteTracker} services.rewriteTracker
 */
export function registerRoutes(ctx, services) {
  const { turnService, contextService, subagentService, rewriteTracker } = services;
  /** @type {(method: string, name: string, handler: RouteHandler) => void} */
  const registerSubagentRoute = (method, name, handler) =>
    registerRoute(ctx, method, `/dsh-plugin-subagent-delete/${name}`, mapSubagentError, handler);
  /** @type {(input: Record<string, unknown>) => string} */
  const parseParentId = (input) => requireId(input.parentSessionId, "parentSessionId");
  /** @type {(input: Record<string, unknown>) => string} */
  const parseChildId = (input) => requireId(input.subagentId, "subagentId");
  /** @type {(input: Record<string, unknown>) => import("./subagents.js").ChildSelection} */
  const parseSelection = (input) => selectChild(parseChildId(input), input.recursive);

  registerRoute(ctx, "POST", "/dsh-turn-eraser", mapTurnError, async (input) => ({
    value: await turnService.handleRequest(input),
  }));
  registerRoute(ctx, "POST", "/dsh-plumbing/context", mapTurnError, async (input) => ({
    value: await contextService.handleRequest(input),
  }));
  registerRoute(ctx, "GET", "/dsh-plumbing/changes", mapSubagentError, async () => ({
    sessions: Object.fromEntries(rewriteTracker.latestBySessionId),
    homeStamp: await rewriteTracker.readHomeStamp(),
  }));
  registerSubagentRoute("GET", "trash", async (input) => ({
    subagents: await subagentService.listTrash(parseParentId(input)),
  }));
  registerSubagentRoute("POST", "restore", async (input) => ({
    restored: await subagentService.restoreSubagent(parseParentId(input), parseChildId(input)),
  }));
  registerSubagentRoute("GET", "list", async (input) => ({
    subagents: await subagentService.listSubagents(
      parseParentId(input),
      {
        ...input,
        include_absent: input.includeAbsent === "true",
      },
      input.includeTime === "true",
    ),
  }));
  registerSubagentRoute("POST", "delete", async (input) => {
    const parentId = parseParentId(input);
    const receipts = await subagentService.deleteSubagents(parentId, parseSelection(input));
    return { deleted: getIdsByStatus(receipts, "deleted") };
  });
  registerSubagentRoute("POST", "release", async (input) => ({
    released: await subagentService.stopSubagents(parseParentId(input), parseSelection(input)),
  }));
  registerSubagentRoute("POST", "cleanup", async (input) => {
    const parentId = requireId(input.sessionId, "sessionId");
    const receipts = await subagentService.deleteSubagents(parentId, ALL_CHILDREN);
    const ids = getIdsByStatus(receipts, "deleted");
    const queued = receipts.filter((receipt) => receipt.row === "deferred").length;
    return { deleted: ids.length, ids, queued };
  });
  registerSubagentRoute("POST", "scrub", async (input) => {
    const receipts = await subagentService.retireAbsentRows(parseParentId(input));
    return {
      removed: getIdsByStatus(receipts, "retired").length,
      queued: getIdsByStatus(receipts, "deferred").length,
    };
  });
}

/**
 * @param {import("./dsh.js").Context} ctx
 * @param {string} method
 * @param {string} path
 * @param {ErrorMapper} mapError
 * @param {RouteHandler} handler
 */
function registerRoute(ctx, method, path, mapError, handler) {
  /** @type {(request: Request) => Promise<[status: number, body: object]>} */
  const handleRequest = async (request) => {
    const rejectionStatus = findRejectionStatus(ctx.connection, request);
    if (rejectionStatus) {
      const [, error] = mapError("usage", "log in to DSH");
      return [rejectionStatus, { ok: false, cause: "login", error }];
    }
    try {
      if (request.method !== method) {
        throw new CommandError("method", `${path} requires ${method}, got ${request.method}`);
      }
      return [200, { ok: true, ...(await handler(await readInput(request))) }];
    } catch (exception) {
      const cause = exception instanceof CommandError ? exception.cause : "failed";
      const [status, error] = mapError(cause, /** @type {Error} */ (exception).message);
      return [status, { ok: false, cause, error }];
    }
  };
  ctx.effect(() =>
    ctx.webServer.register({
      kind: "exact",
      path,
      async handler(request, response) {
        const [status, body] = await handleRequest(request);
        response.writeHead(status, {
          "content-type": "application/json; charset=utf-8",
          "cache-control": "no-store",
          "x-content-type-options": "nosniff",
          // The remainder of a rejected body is never read, so the connection cannot be reused.
          ...(request.complete ? {} : { connection: "close" }),
        });
        response.end(JSON.stringify(body));
      },
    }),
  );
}

/**
 * Returns the query parameters of a GET `request`, or the JSON body of any other.
 * @param {Request} request
 * @returns {Promise<Record<string, unknown>>}
 */
async function readInput(request) {
  if (request.method === "GET") {
    return Object.fromEntries(new URL(request.url ?? "", "http://localhost").searchParams);
  }
  let body = Buffer.alloc(0);
  for await (const chunk of request.iterator({ destroyOnReturn: false })) {
    body = Buffer.concat([body, chunk]);
    if (body.length > MAX_BODY_BYTES) {
      throw new CommandError("usage", `the request body exceeds ${MAX_BODY_BYTES >> 10} KiB`);
    }
  }
  try {
    return { ...JSON.parse(new TextDecoder().decode(body)) };
  } catch (error) {
    const { message } = /** @type {Error} */ (error);
    throw new CommandError("usage", `the request body is not JSON: ${message}`);
  }
}
