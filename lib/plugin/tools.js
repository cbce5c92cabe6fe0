// The model tools, with the names and arguments of dsh-plugin-subagent-clean.

import { CommandError, requireId } from "./commands.js";
import { getIdsByStatus, selectChild } from "./subagents.js";

const LIST_PARAMETERS = {
  type: "object",
  properties: {
    activity: { type: "string", enum: ["running", "inactive"] },
    mode: { type: "string", enum: ["continuable", "one-shot", "unknown", "external"] },
    include_absent: {
      type: "boolean",
      description: "Also list entries whose session no longer exists.",
    },
  },
};

const CHILD_PARAMETERS = {
  type: "object",
  properties: {
    subagent_id: { type: "string", description: "A full id from list_subagents." },
    recursive: { type: "boolean", description: "Required if the subagent has descendants." },
  },
  required: ["subagent_id"],
};

/** @param {"array" | "object"} type */
function buildJsonOutput(type) {
  return {
    schema: { type },
    /** @type {(args: object, value: unknown) => object[]} */
    render: (_, value) => [{ type: "text", text: JSON.stringify(value) }],
  };
}

/** @param {Record<string, unknown>} args */
function parseSelection(args) {
  return selectChild(requireId(args.subagent_id, "subagent_id"), args.recursive);
}

/**
 * Rethrows `error`. A message that refers to command flags is replaced by one for the tools.
 * @param {Error} error
 * @returns {never}
 */
function translateError(error) {
  const toolMessage = {
    "has-children": "The subagent has descendants. Pass recursive: true to include them.",
    "not-found": "subagent_id matches no subagent. list_subagents returns the valid ids.",
    "not-yours":
      "subagent_id is not a descendant of this session. list_subagents returns the valid ids.",
  }[String(error.cause)];
  throw toolMessage ? new CommandError(String(error.cause), toolMessage) : error;
}

/**
 * @param {import("./dsh.js").Context} ctx
 * @param {import("./subagents.js").SubagentService} subagentService
 */
export function registerTools(ctx, subagentService) {
  ctx.tools.register({
    name: "list_subagents",
    description: "List the subagents that you started, and theirs, finished ones included.",
    parameters: LIST_PARAMETERS,
    output: buildJsonOutput("array"),
    execute: (args, { agent }) => subagentService.listSubagents(agent.id, args),
  });
  ctx.tools.register({
    name: "release_subagent",
    description: "Stop one of your subagents. Its conversation is kept.",
    parameters: CHILD_PARAMETERS,
    output: buildJsonOutput("object"),
    async execute(args, { agent }) {
      const released = await subagentService
        .stopSubagents(agent.id, parseSelection(args))
        .catch(translateError);
      return { parent_session_id: agent.id, released };
    },
  });
  ctx.tools.register({
    name: "delete_subagent",
    description:
      "Stop one of your subagents and move it to the trash, from which the user can restore it.",
    parameters: CHILD_PARAMETERS,
    output: buildJsonOutput("object"),
    async execute(args, { agent }) {
      const receipts = await subagentService
        .deleteSubagents(agent.id, parseSelection(args))
        .catch(translateError);
      return {
        parent_session_id: agent.id,
        deleted: getIdsByStatus(receipts, "deleted"),
        already_absent: getIdsByStatus(receipts, "already_absent"),
      };
    },
  });
}
