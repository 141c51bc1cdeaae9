// A dialog that asks for one text.

import { $, isPlainEnter } from "./dom.js";

// Resolves to the text, or to null if the user cancels or leaves it blank.
export function askForText({ title, text, action, hint = "", rows = 1 }) {
  const dialog = $("text-dialog");
  $("text-title").textContent = title;
  $("text-hint").textContent = hint;
  $("text-accept").textContent = action;
  Object.assign($("text-field"), { value: text, rows });
  dialog.returnValue = "";
  dialog.showModal();
  if (rows === 1) $("text-field").select();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      const { value } = $("text-field");
      resolve(dialog.returnValue === "accept" && value.trim() ? value : null);
    };
  });
}

$("text-field").addEventListener("keydown", (event) => {
  if (!isPlainEnter(event) || !(event.target.rows === 1 || event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  $("text-accept").click();
});

$("text-cancel").addEventListener("click", () => $("text-dialog").close());
