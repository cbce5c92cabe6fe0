import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { languageOptions: { globals: globals.node } },
  {
    files: ["lib/plugin/page/*.js", "tests/plugin/*.js"],
    languageOptions: { globals: { ...globals.browser, load: "readonly" } },
  },
];
