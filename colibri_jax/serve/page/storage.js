// localStorage, which may be full or switched off. What it refuses is kept in memory, and the user is told.

import { setNotice } from "./dom.js";

const PREFIX = "colibri.";
const FULL = "This browser's storage is full, so the latest changes are not saved. Export and delete some chats to make room.";
const OFF = "This browser does not let the page store anything. Chats last until you leave, so export those you want to keep.";

const unsaved = new Map();

function report(error) {
  setNotice("storage-notice", error.name === "QuotaExceededError" ? FULL : OFF);
}

function attempt(action, otherwise) {
  try {
    return action();
  } catch (error) {
    report(error);
    return otherwise;
  }
}

function flush() {
  for (const [name, text] of unsaved) {
    attempt(() => {
      localStorage.setItem(PREFIX + name, text);
      unsaved.delete(name);
    });
  }
  if (!unsaved.size) setNotice("storage-notice", "");
}

export function names() {
  const keys = attempt(() => Object.keys(localStorage), []);
  return keys.filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
}

export function read(name) {
  return unsaved.get(name) ?? attempt(() => localStorage.getItem(PREFIX + name), null);
}

export function write(name, text) {
  unsaved.set(name, text);
  flush();
}

export function remove(name) {
  unsaved.delete(name);
  attempt(() => {
    localStorage.removeItem(PREFIX + name);
    flush();
  });
}

// `listener` gets the name of each entry that another tab writes or removes.
export function onChangeElsewhere(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX)) listener(key.slice(PREFIX.length));
  });
}

addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault();
});
