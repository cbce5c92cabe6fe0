// The control beside DSH's context meter, which hides tool calls down to a chosen percentage.

import { formatCount, renderAlert, renderButton, renderLine } from "./controls.js";
import { h, React, requestJson, useEffect, useState } from "./host.js";
import { PopupMenu } from "./popup.js";
import { connectionCounter, refreshRewrites, rewriteStore, useEditError } from "./rewrites.js";

/** @typedef {{ tokens: number, window: number, percent: number, minPercent: number }} ContextRecord */
/**
 * @typedef {object} ContextStatus
 * @property {ContextRecord} context
 * @property {{ operationId: string, turns: number[], context: ContextRecord, crossesThreshold: boolean } | null} undo
 */
/**
 * @typedef {object} HidePreview
 * @property {number} calls
 * @property {ContextRecord | null} context
 * @property {import("../context.js").StepRecord[]} steps
 */

const DEFAULT_TARGET_PERCENT = 40;
const QUERY_DEBOUNCE_MS = 120;

/** @type {(request: object) => Promise<any>} */
const requestContextRoute = async (request) =>
  (await requestJson("dsh-plumbing/context", request)).value;

/**
 * Returns the latest reply to `request`, which is sent again whenever it or `revisionId` changes.
 * `isCurrent` is false while the reply is one to an earlier request.
 * @param {object | null} request null sends nothing
 * @param {string} revisionId
 */
function useContextQuery(request, revisionId) {
  const key = JSON.stringify([request, revisionId]);
  const [reply, setReply] = useState(
    /** @type {{ key: string, value?: any, error?: Error }} */ ({ key: "" }),
  );
  useEffect(() => {
    if (!request) return;
    let isCurrent = true;
    const sendRequest = () =>
      requestContextRoute(request).then(
        (value) => isCurrent && setReply({ key, value }),
        (error) => isCurrent && setReply({ key, error }),
      );
    const timerId = setTimeout(sendRequest, QUERY_DEBOUNCE_MS);
    return () => ((isCurrent = false), clearTimeout(timerId));
  }, [key]);
  const isCurrent = reply.key === key;
  return { value: reply.value, error: isCurrent ? reply.error : undefined, isCurrent };
}

/** @param {import("./host.js").SlotProps} props */
export function ContextMenu(props) {
  const { sessionId, t } = props;
  const menuProps = {
    label: t("freeContext"),
    buttonContent: t("free"),
    buttonClass: "plumbing-context",
    isAvailable: Boolean(props.useProjection("contextPressure")?.contextWindow),
  };
  return h(PopupMenu, menuProps, h(ContextPanel, { ...props, key: sessionId }));
}

/** @param {import("./host.js").SlotProps} props */
function ContextPanel({ sessionId, t, useProjection }) {
  const [editCount, setEditCount] = useState(0);
  const [isPending, setIsPending] = useState(false);
  const [editError, setEditError] = useEditError();
  const [chosenPercent, setChosenPercent] = useState(DEFAULT_TARGET_PERCENT);
  const isRunning = Boolean(useProjection("plumbingRunning"));
  const revisionId = [
    useProjection("plumbingRevision"),
    rewriteStore.useValue()[sessionId]?.stamp,
    connectionCounter.useValue(),
    editCount,
  ].join();
  const statusQuery = useContextQuery({ action: "status", sessionId }, revisionId);
  /** @type {Partial<ContextStatus>} */
  const { context, undo } = statusQuery.value ?? {};
  const minPercent = Math.max(context?.minPercent ?? 100, 1);
  const maxPercent = Math.min(context?.percent ?? 0, 100);
  const canFree = minPercent <= 100 && minPercent < (context?.percent ?? 0);
  const percent = Math.max(minPercent, Math.min(chosenPercent, maxPercent));
  const isAboveTarget = canFree && percent < (context?.percent ?? 0);
  const previewQuery = useContextQuery(
    isAboveTarget && statusQuery.isCurrent ? { action: "preview", sessionId, percent } : null,
    revisionId,
  );
  /** @type {HidePreview | undefined} */
  const preview = previewQuery.value;
  const error = editError ?? statusQuery.error ?? previewQuery.error ?? null;
  if (!context) return renderLine(error ? renderAlert(t, error) : t("loading"));

  const isBlocked = isPending || isRunning || !statusQuery.isCurrent;
  /** @param {object} request */
  const runEdit = async (request) => {
    setIsPending(true);
    const error = await requestContextRoute({ ...request, sessionId }).then(
      () => null,
      (error) => error,
    );
    await refreshRewrites();
    setEditError(error);
    setEditCount((count) => count + 1);
    setIsPending(false);
  };
  const sliderProps = {
    type: "range",
    min: minPercent,
    max: maxPercent,
    value: percent,
    "aria-label": t("target"),
    onChange: (/** @type {any} */ event) => setChosenPercent(Number(event.target.value)),
  };
  const freeProps = {
    disabled: isBlocked || !previewQuery.isCurrent,
    onClick: () => runEdit({ action: "free", percent }),
  };
  const undoProps = {
    disabled: isBlocked,
    onClick: () => runEdit({ action: "undo", operationId: undo?.operationId }),
  };
  const sizes = {
    percent: context.percent,
    tokens: formatCount(context.tokens),
    window: formatCount(context.window),
  };
  // The panel is anchored at its bottom, so the slider is below the list, whose height varies.
  return h(
    React.Fragment,
    null,
    renderLine(h("strong", null, t("contextSize", sizes))),
    undo && renderLine(renderUndoEffect(t, undo), renderButton("strong", undoProps, t("undo"))),
    isAboveTarget &&
      preview?.context &&
      h(
        "ul",
        { className: "plumbing-divided" },
        preview.steps.map((step) => renderStep(t, step)),
      ),
    canFree &&
      h(
        "label",
        { className: "plumbing-line" },
        t("target"),
        h("input", sliderProps),
        h("output", null, `${percent}%`),
      ),
    renderLine(t(canFree ? "freeHint" : "nothingToFree")),
    isAboveTarget &&
      renderLine(
        preview?.context
          ? t("freeResult", { before: context.percent, after: preview.context.percent })
          : t("loading"),
        preview?.context &&
          renderButton(
            "danger",
            freeProps,
            t(preview.calls === 1 ? "hideCall" : "hideCalls", { count: preview.calls }),
          ),
      ),
    (error || isRunning) && renderLine(renderAlert(t, error ?? { cause: "wait" })),
  );
}

/**
 * @param {import("./host.js").Translator} t
 * @param {NonNullable<ContextStatus["undo"]>} undo
 */
function renderUndoEffect(t, { turns, context: { percent }, crossesThreshold }) {
  const values = { turn: turns[0], count: turns.length, percent };
  return h(
    React.Fragment,
    null,
    t(turns.length === 1 ? "lastHideOne" : "lastHide", values),
    crossesThreshold && h("div", { className: "plumbing-error" }, t("overThreshold", values)),
  );
}

/**
 * @param {import("./host.js").Translator} t
 * @param {import("../context.js").StepRecord} step
 */
function renderStep(t, { seq, turn, tokens, tools, preview }) {
  const text = `${tools.join(", ")}: ${preview}`;
  return h(
    "li",
    { key: seq, className: "plumbing-line plumbing-row" },
    h("span", null, t("turn", { turn })),
    h("span", { className: "plumbing-label", title: text }, text),
    h("span", null, `−${formatCount(tokens)}`),
  );
}
