// The modules that DSH provides to the page, and the HTTP client for the plugin's routes.
//
// DSH loads one script per plugin, so dsh-setup concatenates the files of this directory into
// client.js. Their top-level names must be unique, and imports cannot use aliases.

/** @typedef {(key: string, values?: Record<string, unknown>) => string} Translator */
/**
 * @typedef {object} SlotProps
 * @property {string} sessionId
 * @property {Translator} t
 * @property {(key: string) => any} useProjection
 * @property {(select: (session: any) => any) => any} [useSession]
 */

/** @type {typeof import("react")} */
export const React = load("react");
export const {
  Component,
  createElement: h,
  useEffect,
  useRef,
  useState,
  useSyncExternalStore,
} = React;
export const { createPortal } = load("react-dom");
/** DSH's UI components. Each use has a fallback, because their set differs between releases. */
export const ui = runIsolated(() => load("@deepseek-ai/dsh-client-ui-primitives")) ?? {};

/**
 * Returns the result of `action`. Logs an exception, so that it disables no other part of the page.
 * @template T
 * @param {() => T} action
 */
export function runIsolated(action) {
  try {
    return action();
  } catch (error) {
    console.error("dsh-plumbing:", error);
    return undefined;
  }
}

/**
 * Sends a GET request, or a POST request if there is a `body`. Rejects with an error whose `cause`
 * selects the text that `renderAlert` shows.
 * @param {string} path relative, because DSH can be served under a URL prefix
 * @param {object} [body]
 * @returns {Promise<any>}
 */
export async function requestJson(path, body) {
  const headers = { "content-type": "application/json" };
  const reply = await fetch(path, body && { method: "POST", headers, body: JSON.stringify(body) })
    .then((response) => response.json())
    .catch(() => ({}));
  if (reply.ok) return reply;
  throw new Error(reply.error?.message ?? reply.error, { cause: reply.cause ?? "offline" });
}

/**
 * Returns an observable store. Components subscribe to it with the `useValue` hook.
 * @template T
 * @param {T} value the initial value
 */
export function createStore(value) {
  /** @type {Set<() => void>} */
  const listeners = new Set();
  /** @param {() => void} listener */
  const addListener = (listener) => {
    listeners.add(listener);
    return () => void listeners.delete(listener);
  };
  return {
    getValue: () => value,
    useValue: () => useSyncExternalStore(addListener, () => value),
    hasListeners: () => listeners.size > 0,
    /** @param {T} newValue */
    setValue(newValue) {
      value = newValue;
      listeners.forEach((listener) => listener());
    },
  };
}
