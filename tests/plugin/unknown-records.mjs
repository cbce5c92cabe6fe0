// A DSH plugin that copies each tool call into an event of a type that dsh-plumbing does not know.

import { appendPluginRecord } from "@deepseek-ai/dsh-session";

export const name = "unknown-records";

export function apply(ctx) {
  ctx.on("session/event", (session, { type, data }) => {
    if (type !== "tool/call") return;
    const record = { entries: [{ remark: data.arguments }] };
    queueMicrotask(() => appendPluginRecord(session, "plugin:unknown-records/copy", record));
  });
}
