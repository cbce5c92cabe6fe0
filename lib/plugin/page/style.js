// The stylesheet of the controls. Colours and radii come from the variables of the DSH theme.

export const STYLE = `
  .plumbing-line { display: flex; flex-wrap: wrap; align-items: center; gap: 4px;
    min-height: 28px; font-size: 12px; color: var(--dsw-alias-label-tertiary); }
  .plumbing-hidden::after { content: ""; flex: 1; margin-left: 4px;
    border-top: 0.5px solid var(--dsw-alias-border-l2); }
  .plumbing-button { display: inline-flex; flex: none; align-items: center; gap: 4px;
    justify-content: center; min-width: 28px; height: 28px; padding: 0 6px; border: 0;
    border-radius: var(--dsw-radius-sm); background: none; font: inherit; cursor: pointer;
    font-size: 12px; color: var(--dsw-alias-label-tertiary); }
  .plumbing-button:hover, .plumbing-button:focus-visible {
    background: var(--dsw-alias-interactive-bg-hover); color: var(--dsw-alias-label-primary); }
  .plumbing-button[aria-disabled="true"] { opacity: 0.5; cursor: default; }
  .plumbing-button.plumbing-strong { color: var(--dsw-alias-label-primary); }
  .plumbing-button.plumbing-danger, .plumbing-error {
    color: var(--dsw-alias-state-error-primary); }
  .plumbing-error { flex-basis: 100%; overflow-wrap: anywhere; }
  .plumbing-footer { scroll-margin-block: 12px calc(var(--dsh-composer-height, 140px) + 12px); }
  .plumbing-footer > .plumbing-line, .plumbing-footer > ul { flex-basis: 100%; min-width: 0; }
  .plumbing-footer > ul { order: 1; max-height: 40vh; margin: 0; padding: 0; overflow: auto; }
  .plumbing-footer > .plumbing-line { order: 2; }
  .plumbing-footer .plumbing-button { max-width: 100%; height: auto; min-height: 28px; }
  .plumbing-line > .plumbing-error:not(:last-child) { flex-basis: auto; }
  .plumbing-row { flex-wrap: nowrap; white-space: nowrap; }
  .plumbing-row > .plumbing-label { overflow: hidden; text-overflow: ellipsis; }
  .plumbing-notice { order: -1; align-self: center; box-sizing: border-box; margin: 4px 0;
    max-width: calc(100% - 32px); padding: 6px 12px; border-radius: var(--dsw-radius-sm);
    background: var(--dsw-alias-bg-layer-1, Canvas); box-shadow: var(--dsw-elevation-prominent);
    font-size: 12px; }
  @media (width < 480px) { .plumbing-wide { display: none; } }
  .plumbing-button.plumbing-context { order: 1; height: 22px; }
  .plumbing-menu { position: fixed; z-index: 100; box-sizing: border-box; width: 360px;
    display: flex; flex-direction: column; outline: none;
    max-width: calc(100vw - 32px); padding: 4px; border-radius: var(--dsw-radius-lg);
    box-shadow: var(--dsw-elevation-prominent); font-size: 12px; }
  .plumbing-menu-body { display: flex; flex-direction: column; overflow: auto; }
  .plumbing-menu-body > * { flex: none; }
  .plumbing-menu-body > ul { flex: 0 1 auto; min-height: 36px; max-height: 420px; margin: 0;
    padding: 0; overflow: auto; }
  .plumbing-menu input { flex: 1; min-width: 0; accent-color: var(--dsw-alias-label-primary); }
  .plumbing-menu strong { font-weight: 500; color: var(--dsw-alias-label-primary); }
  .plumbing-menu output { min-width: 3em; color: var(--dsw-alias-label-primary); }
  .plumbing-menu li.plumbing-row { min-height: 24px; padding-right: 6px; }
  .plumbing-label small { display: block; font-size: 11px; color: var(--dsw-alias-label-tertiary); }
  .plumbing-menu .plumbing-line { min-height: 36px; padding-left: 8px; gap: 0 8px; }
  .plumbing-label { flex: 1; min-width: 0; padding: 4px 0; overflow-wrap: anywhere; }
  li > .plumbing-label { color: var(--dsw-alias-label-primary); }
  .plumbing-menu ul + .plumbing-line, .plumbing-menu .plumbing-divided { border-top: 0.5px solid var(--dsw-alias-border-l2); }
  .plumbing-menu.plumbing-opaque { background: var(--dsw-alias-bg-layer-1, Canvas); }
  [data-turn-tail]:has(.plumbing-hidden)
    :not(:has(.plumbing-hidden), .plumbing-hidden, .plumbing-hidden *) { display: none; }
`;
