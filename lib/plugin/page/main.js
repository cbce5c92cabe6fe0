// The entry point in the page: registers each control in its slot.

import { ContextMenu } from "./context-menu.js";
import { ErrorBoundary } from "./controls.js";
import { h, runIsolated } from "./host.js";
import { HiddenTurnNavigation } from "./navigation.js";
import { MESSAGES } from "./messages.js";
import { subscribeToRewrites } from "./rewrites.js";
import { SessionNotice } from "./session-notice.js";
import { STYLE } from "./style.js";
import { SubagentMenu } from "./subagent-menu.js";
import { TurnFooter } from "./turn-footer.js";

export const inject = ["locale", "remote", "sessions", "slots"];

/** @param {any} ctx */
export function apply(ctx) {
  runIsolated(() => ctx.effect(() => ctx.locale.register("dsh-plumbing", MESSAGES)));
  ctx.effect(() => {
    const style = Object.assign(document.createElement("style"), { textContent: STYLE });
    document.head.append(style);
    return () => style.remove();
  });
  runIsolated(() => subscribeToRewrites(ctx));

  /** @type {[string, (props: any) => any][]} */
  const slots = [
    ["conversation.chat.turnTail", TurnFooter],
    ["conversation.session.header.actions", SubagentMenu],
    ["conversation.composer.dock", ContextMenu],
    ["conversation.input.dock", SessionNotice],
    ["conversation.input.dock", HiddenTurnNavigation],
  ];
  for (const [name, component] of slots) {
    const entry = { name, id: `dsh-plumbing-${component.name}`, order: 11, locale: "dsh-plumbing" };
    /** @param {import("./host.js").SlotProps} props */
    const IsolatedComponent = (props) => h(ErrorBoundary, { t: props.t }, h(component, props));
    runIsolated(() => ctx.slots.inject(name, () => ctx.slots.register(entry, IsolatedComponent)));
  }
}
