// Intercepts calls to DSH's services, for the values that DSH passes to no event.

/**
 * Routes each call of the one-argument `method` of `service` through `interceptor`, until `ctx` is
 * disposed. Does nothing if the method does not exist.
 * @param {import("./dsh.js").Context} ctx
 * @param {any} service
 * @param {string} method
 * @param {(request: any, callOriginal: () => Promise<any>) => Promise<unknown>} interceptor
 */
export function interceptMethod(ctx, service, method, interceptor) {
  if (typeof service?.[method] !== "function") return;
  // Reading `service[method]` would bind the method to this plugin's context, not the caller's.
  const ownMethod = Object.getOwnPropertyDescriptor(service, method)?.value;
  const prototype = Object.getPrototypeOf(service);
  let isActive = true;
  /** @type {(this: unknown, request: unknown, ...rest: unknown[]) => unknown} */
  const value = function (request, ...rest) {
    const callOriginal = () => (ownMethod ?? prototype[method]).call(this, request, ...rest);
    return isActive ? interceptor(request, callOriginal) : callOriginal();
  };
  Object.defineProperty(service, method, { value, configurable: true, writable: true });
  // The wrapper stays, because another plugin may have wrapped it since.
  ctx.effect(() => () => (isActive = false));
}
