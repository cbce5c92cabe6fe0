// Locators and actions for the controls of the web UI.

export const getButton = (page, name) => page.getByRole("button", { name, exact: true });
export const getComposer = (page) => page.locator("[contenteditable=true]").first();
export const getAnswer = (page, prompt) => page.getByText(`ANSWER PROMPT ${prompt}`);

export const readFocusedLabel = (page) => page.evaluate(() => document.activeElement.ariaLabel);

export async function readMeterPercent(page) {
  const label = await page.getByRole("button", { name: "context used" }).getAttribute("aria-label");
  return parseFloat(label);
}

export async function hideTurn(page, turn, optionLabel = "This turn") {
  await getButton(page, `Hide turn ${turn} from the model`).click();
  await getButton(page, optionLabel).click();
}

/** Locates the button `name` once it is enabled. Confirmation buttons are disabled at first. */
export const getEnabledButton = (page, name) =>
  getButton(page, name).and(page.locator("[aria-disabled=false]"));

/** Whether the center of `locator` is inside the viewport, and no other element covers it. */
export const isUncovered = (locator) =>
  locator.evaluate((element) => {
    const { x, y, width, height } = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
  });
