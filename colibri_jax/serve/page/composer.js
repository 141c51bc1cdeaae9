// The box that a message is written in, and its draft.

import { ask } from "./answering.js";
import { currentChat, draftName, on, running } from "./chats.js";
import { $, isPlainEnter } from "./dom.js";
import { pictureTray } from "./pictures.js";
import { onStatus } from "./status.js";
import * as storage from "./storage.js";

const box = $("prompt");
const isTouch = matchMedia("(pointer: coarse)"); // Such a keyboard has no Shift+Enter, so Enter starts a line.
let readsPictures = false;
const attached = pictureTray("attached", $("chat"), { refusal: () => (readsPictures ? "" : "This model reads no pictures.") });

function fitBox() {
  box.style.height = "auto";
  if (box.value && box.scrollHeight) box.style.height = `${box.scrollHeight}px`;
}

function saveDraft() {
  if (box.value) storage.write(draftName(currentChat()), box.value);
  else storage.remove(draftName(currentChat()));
}

// Stop is a button of its own, beside Send, so that the second click of a double click cannot reach it.
function showButtons() {
  const isRunning = running.has(currentChat());
  $("send").disabled = isRunning;
  $("stop").hidden = !isRunning;
}

export function focusBox() {
  if (!isTouch.matches) box.focus();
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = box.value.replace(/^\s*\n/, "").trimEnd(); // Pasted code keeps its first indentation.
  const pictures = attached.get();
  if (!(question || pictures.length) || running.has(currentChat())) return;
  box.value = "";
  attached.set([]);
  saveDraft();
  fitBox();
  ask(currentChat(), question, pictures);
  focusBox();
});

$("stop").addEventListener("click", () => {
  running.get(currentChat())?.abort();
  focusBox();
});

box.addEventListener("keydown", (event) => {
  if (!isPlainEnter(event) || (isTouch.matches && !event.ctrlKey && !event.metaKey)) return;
  event.preventDefault();
  $("ask").requestSubmit();
});

box.addEventListener("input", () => {
  saveDraft();
  fitBox();
});

// Another tab may have written over this one's draft.
addEventListener("pagehide", () => {
  if (box.value) saveDraft();
});

onStatus(({ models = [] }) => {
  readsPictures = Boolean(models[0]?.abilities.includes("read_images"));
  $("attached-add").hidden = !readsPictures;
});

on("change", showButtons);
on("open", (chat) => {
  box.value = storage.read(draftName(chat)) ?? "";
  fitBox();
  showButtons();
});
