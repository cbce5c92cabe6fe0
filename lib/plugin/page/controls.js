// The buttons, confirmation prompts and alerts that the controls share.

import { Component, h, ui, useEffect, useState } from "./host.js";
import { MESSAGES } from "./messages.js";

const CONFIRM_TIMEOUT_MS = 4000;
const CONFIRM_POLL_INTERVAL_MS = 250;
/** Longer than the interval between the clicks of a double click. */
const CONFIRM_DELAY_MS = 400;

/**
 * Renders a button that ignores the second click of a double click and an auto-repeated Enter.
 * @param {"" | "strong" | "danger"} variant
 * @param {{ onClick: () => void, disabled?: boolean } & Record<string, unknown>} props
 * @param {import("react").ReactNode[]} children
 */
export function renderButton(variant, { onClick, disabled = false, ...props }, ...children) {
  return h(
    "button",
    {
      type: "button",
      className: `plumbing-button ${variant && `plumbing-${variant}`}`,
      // The `disabled` attribute would remove the keyboard focus.
      "aria-disabled": disabled,
      onClick: (event) => disabled || event.detail > 1 || onClick(),
      onKeyDown: (event) => event.repeat && event.key === "Enter" && event.preventDefault(),
      ...props,
    },
    ...children,
  );
}

/** @param {string} label */
export const getLabelProps = (label) => ({ "aria-label": label, title: label });
export const renderTrashIcon = () =>
  ui.IconTrashOutlineRegular
    ? h(ui.IconTrashOutlineRegular, { size: 14 })
    : h("span", { "aria-hidden": true }, "×");

/** @param {number} count */
export const formatCount = (count) =>
  count.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });

/** Whether the focus is in a text field, such as the composer. */
export const isEditingText = () => Boolean(document.activeElement?.matches(":read-write"));

/**
 * Tracks the open confirmation prompt; `promptKey` is "" if there is none. `canConfirm` is true
 * after `CONFIRM_DELAY_MS`. The prompt closes once it has had neither the pointer nor the focus for
 * `CONFIRM_TIMEOUT_MS`.
 * @param {import("./popup.js").ElementRef} promptRef the element that contains the prompt
 */
export function useConfirmation(promptRef) {
  const [promptKey, setPromptKey] = useState("");
  const [confirmableKey, setConfirmableKey] = useState("");
  useEffect(() => {
    if (!promptKey) return;
    let idleMs = 0;
    const delayId = setTimeout(setConfirmableKey, CONFIRM_DELAY_MS, promptKey);
    const intervalId = setInterval(() => {
      const isInUse = promptRef.current?.matches(":hover, :focus-within");
      idleMs = isInUse ? 0 : idleMs + CONFIRM_POLL_INTERVAL_MS;
      if (idleMs >= CONFIRM_TIMEOUT_MS) setPromptKey("");
    }, CONFIRM_POLL_INTERVAL_MS);
    return () => (clearTimeout(delayId), clearInterval(intervalId), setConfirmableKey(""));
  }, [promptKey, promptRef]);
  return { promptKey, setPromptKey, canConfirm: confirmableKey === promptKey };
}

/**
 * Renders a row of a panel: `label`, which takes the free width, and then `children`.
 * @param {import("react").ReactNode} label
 * @param {import("react").ReactNode[]} children
 */
export const renderLine = (label, ...children) =>
  h(
    "div",
    { className: "plumbing-line" },
    h("span", { className: "plumbing-label" }, label),
    ...children,
  );

/**
 * Renders the localized text for `error.cause`. `error.message` is only the tooltip, because it is
 * in English and written for the command line.
 * @param {import("./host.js").Translator} t
 * @param {{ cause?: unknown, message?: string } | null} error
 */
export function renderAlert(t, error) {
  if (!error) return null;
  const key = String(error.cause) in MESSAGES.en ? String(error.cause) : "refused";
  return h("span", { className: "plumbing-error", role: "alert", title: error.message }, t(key));
}

/**
 * Replaces its children with an alert if they throw while rendering.
 */
export class ErrorBoundary extends Component {
  /** @type {{ error: Error | null }} */
  state = { error: null };

  /** @param {Error} error */
  static getDerivedStateFromError(error) {
    return { error };
  }

  render() {
    const { t, children } = this.props;
    const { error } = this.state;
    return error ? renderAlert(t, { cause: "unsupported", message: error.message }) : children;
  }
}
