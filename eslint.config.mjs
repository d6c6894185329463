// Every browser file is linted and type-checked, unless its first line says that it has no types.

import { readFileSync, readdirSync } from "node:fs";

import js from "@eslint/js";
import globals from "globals";

const FOLDER = "dcp_inspect/viewer/browser";
const untyped = readdirSync(FOLDER)
  .map((name) => `${FOLDER}/${name}`)
  .filter((path) => readFileSync(path, "utf8").startsWith("// @ts-nocheck"));

export default [
  { ignores: untyped },
  js.configs.recommended,
  { languageOptions: { globals: globals.browser }, rules: { eqeqeq: "error", "prefer-const": "error" } },
];
