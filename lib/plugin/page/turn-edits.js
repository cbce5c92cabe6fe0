// Runs the edits of one turn footer, and renders the outcome of one that was not applied.

import { renderAlert, renderButton } from "./controls.js";
import { h, useEffect, useState } from "./host.js";

/** @typedef {import("./turn-states.js").TurnEdit} TurnEdit */
/**
 * @typedef {object} Refusal an edit that was not applied
 * @property {TurnEdit} edit
 * @property {{ cause?: unknown, message?: string }} [error]
 * @property {import("../restores.js").ContextSize} [crossing] set if it needs confirmation
 */

/**
 * A refusal stays until it is dismissed, another edit starts, or `stateKey` changes.
 * @param {import("./host.js").SlotProps} props
 * @param {import("./turn-states.js").TurnStateLoader} loader
 * @param {string} stateKey identifies the state of the footer's turns
 * @param {() => void} retainFocus called before the refusal's buttons are unmounted
 */
export function useTurnEdits({ t, useProjection }, loader, stateKey, retainFocus) {
  const isRunning = Boolean(useProjection("plumbingRunning"));
  const [isPending, setIsPending] = useState(false);
  const [refusal, setRefusal] = useState(/** @type {Refusal | null} */ (null));
  useEffect(() => setRefusal(null), [stateKey]);

  const dismissRefusal = () => (retainFocus(), setRefusal(null));
  /** @param {TurnEdit} edit */
  const runEdit = (edit) => {
    if (isRunning) return setRefusal({ edit, error: { cause: "busy" } });
    dismissRefusal();
    setIsPending(true);
    loader
      .editTurns(edit)
      .then(
        (crossing) => crossing && setRefusal({ edit, crossing }),
        (error) => setRefusal({ edit, error }),
      )
      .finally(() => setIsPending(false));
  };
  /** @param {Refusal} refusal */
  const renderRefusal = ({ edit, error, crossing }) => {
    const isBusy = error?.cause === "busy";
    const busyError = { cause: isRunning ? "wait" : "wasBusy", message: error?.message };
    const onClick = () => runEdit(crossing ? { ...edit, checkThreshold: false } : edit);
    return h(
      "div",
      { className: "plumbing-line" },
      crossing
        ? h("span", { role: "alert", className: "plumbing-error" }, t("overThreshold", crossing))
        : renderAlert(t, isBusy ? busyError : (error ?? null)),
      crossing && renderButton("danger", { onClick }, t("restoreAnyway")),
      isBusy && !isRunning && renderButton("strong", { onClick }, t("tryAgain")),
      renderButton("", { onClick: dismissRefusal }, t("cancel")),
    );
  };
  return {
    runEdit,
    isPending,
    dismissRefusal,
    refusal,
    refusalLine: refusal && renderRefusal(refusal),
  };
}
