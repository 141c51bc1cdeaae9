// A narrow screen shows one of the three columns at a time.

import { $ } from "./dom.js";

export function showView(name) {
  document.body.dataset.view = name;
  for (const tab of $("views").children) tab.ariaPressed = tab.value === name;
}

for (const tab of $("views").children) tab.addEventListener("click", () => showView(tab.value));
