// The API key. It lasts as long as the tab, and is never stored with the chats.

import { $ } from "./dom.js";

const NAME = "colibri.key";
let key = "";

try {
  key = sessionStorage.getItem(NAME) ?? "";
} catch {
  // Storage is off, which storage.js reports.
}

export const keyValue = () => key;

export function showKeyForm(isShown) {
  $("key-form").hidden = !isShown;
}

$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  try {
    sessionStorage.setItem(NAME, key);
  } catch {
    // The key still holds until the page is reloaded.
  }
});
