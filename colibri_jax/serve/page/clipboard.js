// Buttons that copy.

import { button, element } from "./dom.js";

const FEEDBACK_MS = 1500;

// A page that came over plain HTTP from another machine has no navigator.clipboard.
function copyBySelection(text) {
  const focused = document.activeElement;
  const field = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus({ preventScroll: true });
  return isCopied;
}

async function copy(text) {
  if (!navigator.clipboard) return copyBySelection(text);
  return navigator.clipboard.writeText(text).then(() => true, () => false);
}

export function copyButton(label, getText) {
  const made = button(label, async () => {
    made.textContent = (await copy(getText())) ? "Copied" : "The browser refused to copy";
    setTimeout(() => (made.textContent = label), FEEDBACK_MS);
  });
  return made;
}
