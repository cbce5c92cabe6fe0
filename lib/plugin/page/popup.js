// A button with a popup panel: its position, dismissal and keyboard navigation.

import { getLabelProps, renderButton } from "./controls.js";
import { createPortal, h, React, ui, useEffect, useRef, useState } from "./host.js";

/** @typedef {{ current: HTMLElement | null }} ElementRef */

const ANCHOR_GAP_PX = 5;
const VIEWPORT_MARGIN_PX = 16;

/**
 * Returns the panel's fixed position and maximum height, on the side of the anchor that has more
 * space, or null until it is measured.
 * @param {boolean} isOpen
 * @param {ElementRef} anchorRef
 * @param {ElementRef} panelRef
 */
function usePanelPosition(isOpen, anchorRef, panelRef) {
  const [position, setPosition] = useState(/** @type {Record<string, number> | null} */ (null));
  React.useLayoutEffect(() => {
    const [anchor, panel] = [anchorRef.current, panelRef.current];
    if (!isOpen || !anchor || !panel) return setPosition(null);
    const updatePosition = () => {
      const { left, top, bottom } = anchor.getBoundingClientRect();
      const { innerWidth, innerHeight } = window;
      const isBelow = innerHeight - bottom >= top;
      const offset = ANCHOR_GAP_PX + (isBelow ? bottom : innerHeight - top);
      const maxLeft = innerWidth - panel.offsetWidth - VIEWPORT_MARGIN_PX;
      setPosition({
        left: Math.max(VIEWPORT_MARGIN_PX, Math.min(left, maxLeft)),
        [isBelow ? "top" : "bottom"]: offset,
        maxHeight: innerHeight - offset - VIEWPORT_MARGIN_PX,
      });
    };
    updatePosition();
    window.addEventListener("resize", updatePosition);
    return () => window.removeEventListener("resize", updatePosition);
  }, [isOpen, anchorRef, panelRef]);
  return position;
}

/**
 * Calls `onPointerDown` for a pointer that is pressed outside all of `elementRefs`.
 * @param {boolean} isEnabled
 * @param {ElementRef[]} elementRefs
 * @param {() => void} onPointerDown
 */
function useOutsidePointer(isEnabled, elementRefs, onPointerDown) {
  useEffect(() => {
    if (!isEnabled) return;
    /** @param {Event} event */
    const listener = ({ target }) =>
      elementRefs.some((ref) => ref.current?.contains(/** @type {Node} */ (target))) ||
      onPointerDown();
    document.addEventListener("pointerdown", listener);
    return () => document.removeEventListener("pointerdown", listener);
  });
}

/**
 * Focuses the panel when it opens. When the focused element is removed, focuses the row that now
 * has the index of its row, or else the panel.
 * @param {boolean} isOpen
 * @param {ElementRef} panelRef
 */
function usePanelFocus(isOpen, panelRef) {
  useEffect(() => {
    const panel = panelRef.current;
    if (!isOpen || !panel) return;
    /** @type {Element | null | undefined} */
    let list;
    let rowIndex = 0;
    const recordRow = () => {
      const row = document.activeElement?.closest("li");
      list = row?.parentElement;
      rowIndex = row && list ? [...list.children].indexOf(row) : 0;
    };
    const observer = new MutationObserver(() => {
      if (document.activeElement !== document.body) return recordRow();
      const row = list?.isConnected ? (list.children[rowIndex] ?? list.lastElementChild) : null;
      (row?.querySelector("button") ?? panel).focus();
    });
    panel.addEventListener("focusin", recordRow);
    observer.observe(panel, { childList: true, subtree: true });
    panel.focus();
    return () => observer.disconnect();
  }, [isOpen, panelRef]);
}

/**
 * @param {object} props
 * @param {string} props.label the accessible name of the button and of the panel
 * @param {import("react").ReactNode} props.buttonContent
 * @param {string} [props.buttonClass]
 * @param {boolean} props.isAvailable if false, the button is removed once the panel is closed
 * @param {import("react").ReactNode} [props.children] mounted only while the panel is open
 */
export function PopupMenu({ label, buttonContent, buttonClass = "", isAvailable, children }) {
  const [isOpen, setIsOpen] = useState(false);
  const anchorRef = useRef(/** @type {HTMLButtonElement | null} */ (null));
  const panelRef = useRef(/** @type {HTMLElement | null} */ (null));
  const position = usePanelPosition(isOpen, anchorRef, panelRef);
  useOutsidePointer(isOpen, [anchorRef, panelRef], () => setIsOpen(false));
  usePanelFocus(isOpen && Boolean(position), panelRef);
  if (!isAvailable && !isOpen) return null;

  /** @param {KeyboardEvent} event */
  const onKeyDown = (event) => {
    const controls = /** @type {HTMLElement[]} */ ([
      ...(panelRef.current?.querySelectorAll("button, input") ?? []),
    ]);
    const index = controls.findIndex((control) => control === document.activeElement);
    const isAtBoundary = event.shiftKey ? index <= 0 : index === controls.length - 1;
    // The wheel may have scrolled the focused control out of view.
    controls[index]?.scrollIntoView({ block: "nearest" });
    if (event.key === "ArrowDown" || event.key === "ArrowUp") {
      const nextIndex =
        event.key === "ArrowDown" ? (index + 1) % controls.length : Math.max(index, 0) - 1;
      controls.at(nextIndex)?.focus();
    } else if (event.key === "Escape" || (event.key === "Tab" && isAtBoundary)) {
      setIsOpen(false);
      anchorRef.current?.focus();
    } else {
      return;
    }
    event.preventDefault();
  };
  const buttonProps = {
    ref: anchorRef,
    className: `plumbing-button ${buttonClass}`,
    "aria-haspopup": "dialog",
    "aria-expanded": isOpen,
    ...getLabelProps(label),
    onClick: () => setIsOpen(!isOpen),
  };
  const panelProps = {
    ref: panelRef,
    className: ui.MenuSurface ? "plumbing-menu" : "plumbing-menu plumbing-opaque",
    style: position ?? { visibility: "hidden" },
    role: "dialog",
    tabIndex: -1,
    "aria-label": label,
    onKeyDown,
  };
  const body = h("div", { className: "plumbing-menu-body" }, children);
  return h(
    React.Fragment,
    null,
    renderButton("", buttonProps, buttonContent),
    isOpen && createPortal(h(ui.MenuSurface ?? "div", panelProps, body), document.body),
  );
}
