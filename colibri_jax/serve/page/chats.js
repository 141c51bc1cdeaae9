// All chats, and the one that is open. Each has its own entry in storage, so tabs never write over each other's.

import { counted, setNotice } from "./dom.js";
import { NO_SETTINGS, VERSION, isChat, isSettings, newChat, newId, parse } from "./format.js";
import * as storage from "./storage.js";

const ENTRY = "chat.";

const chats = new Map(); // By id. A chat without turns is neither here nor in storage.
const lastSeen = new Map(); // By id: the stored text that this tab last read or wrote.
const listeners = { open: [], change: [] };
let current;

// The chats that this tab is writing an answer to, and the AbortController of each.
export const running = new Map();

export const currentChat = () => current;
export const allChats = () => [...chats.values()].sort((one, other) => other.updated_at - one.updated_at);
export const draftName = (chat) => `draft.${chat.turns.length ? chat.id : "new"}`;

// "open": another chat is shown. "change": a chat was changed, added or deleted. The listener gets that chat.
export function on(event, listener) {
  listeners[event].push(listener);
}

function emit(event, chat) {
  for (const listener of listeners[event]) listener(chat);
}

function showInAddress() {
  history.replaceState(null, "", chats.has(current.id) ? `#${current.id}` : location.pathname);
}

export function open(chat) {
  current = chat;
  showInAddress();
  emit("open", chat);
}

export function openNew() {
  const stored = parse(storage.read("settings"));
  open(newChat(stored?.version === VERSION && isSettings(stored.settings) ? stored.settings : NO_SETTINGS));
}

// New chats start with these too.
export function setSettings(chat, settings) {
  chat.settings = settings;
  storage.write("settings", JSON.stringify({ version: VERSION, settings }));
  save(chat);
}

// If another tab has changed the chat meanwhile, its version stays and this one becomes a copy.
export function save(chat) {
  if (chat.turns.length) {
    const stored = storage.read(ENTRY + chat.id);
    if (stored !== null && stored !== lastSeen.get(chat.id)) {
      chats.delete(chat.id);
      load(chat.id);
      Object.assign(chat, { id: newId(), title: `${chat.title} (copy)` });
    }
    chats.set(chat.id, chat);
    lastSeen.set(chat.id, JSON.stringify(chat));
    storage.write(ENTRY + chat.id, lastSeen.get(chat.id));
    if (chat === current && location.hash !== `#${chat.id}`) showInAddress();
  }
  emit("change", chat);
}

export function remove(chat) {
  running.get(chat)?.abort();
  storage.remove(draftName(chat));
  storage.remove(ENTRY + chat.id);
  forget(chat);
}

function forget(chat) {
  chats.delete(chat.id);
  chat.turns = []; // So that an answer that is ending does not save it again.
  if (chat === current) openNew();
  emit("change", chat);
}

// Whether the entry is a chat that this version can read. Any other is left as it is.
function load(id) {
  const text = storage.read(ENTRY + id);
  const stored = parse(text);
  if (!isChat(stored) || stored.id !== id) return false;
  chats.set(id, Object.assign(chats.get(id) ?? {}, stored));
  lastSeen.set(id, text);
  return true;
}

function followOtherTab(name) {
  if (!name.startsWith(ENTRY)) return;
  const id = name.slice(ENTRY.length);
  if (running.has(chats.get(id))) return; // `save` settles it.
  if (load(id)) emit("change", chats.get(id));
  else if (chats.has(id) && storage.read(name) === null) forget(chats.get(id));
}

function openFromAddress() {
  const chat = chats.get(location.hash.slice(1));
  if (chat) open(chat);
  else openNew();
}

export function start() {
  const ids = storage.names().filter((name) => name.startsWith(ENTRY)).map((name) => name.slice(ENTRY.length));
  const unreadable = ids.filter((id) => !load(id));
  if (unreadable.length) {
    const cause = "damaged, or from a newer version of colibri. Nothing was deleted.";
    setNotice("chats-notice", `${counted(unreadable.length, "stored chat")} cannot be shown: ${cause}`);
  }
  storage.onChangeElsewhere(followOtherTab);
  addEventListener("hashchange", openFromAddress);
  openFromAddress();
}
