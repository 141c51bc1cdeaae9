// Shows the open chat's turns.

import { answer, askInstead, onGrowth } from "./answering.js";
import { currentChat, on, running } from "./chats.js";
import { copyButton } from "./clipboard.js";
import { $, button, setText } from "./dom.js";
import { noteOf, problemOf, waysOn } from "./endings.js";
import { showMarkdown } from "./markdown.js";
import { picture } from "./pictures.js";
import { askForText } from "./text-dialog.js";

const NEAR_END_PX = 24;

const log = $("messages");
let isFollowing = true; // The log keeps to its end, until the user scrolls up.
let lastScrollTop = 0;
let isDrawPending = false;
const drawnFrom = new WeakMap(); // For each part of a turn, the values that it shows.

// Calls `draw` unless the part shows these values already.
function update(part, values, draw) {
  if (drawnFrom.get(part)?.every((value, index) => value === values[index])) return;
  drawnFrom.set(part, values);
  draw(part);
}

async function edit(chat, index) {
  const hint = index < chat.turns.length - 1 ? "This starts a copy of the chat. The original stays as it is." : "";
  const question = await askForText({ title: "Edit the message", text: chat.turns[index].question, action: "Ask again", hint, rows: 8 });
  if (question && !running.has(chat)) askInstead(chat, index, question);
}

function actionsOf(chat, index) {
  const turn = chat.turns[index];
  const isIdle = !running.has(chat);
  const mayAnswer = isIdle && index === chat.turns.length - 1;
  return [
    ...(mayAnswer ? waysOn(chat, turn) : []),
    turn.answer && copyButton("Copy", () => chat.turns[index].answer),
    mayAnswer && button("Retry", () => answer(chat)),
    isIdle && button("Edit", () => edit(chat, index), { ariaLabel: "Edit the message" }),
  ].filter(Boolean);
}

function drawTurn(article, chat, index) {
  const turn = chat.turns[index];
  const part = (name) => article.querySelector(`.${name}`);
  const isLast = index === chat.turns.length - 1;
  const isRunning = isLast && running.has(chat);
  const isLeftOut = index < chat.left_out || (!isLast && !turn.answer);
  article.classList.toggle("left-out", isLeftOut);
  part("left-out-mark").hidden = !isLeftOut;
  update(part("pictures"), [turn.pictures], (list) => list.replaceChildren(...(turn.pictures ?? []).map((url) => picture(url, "Your picture"))));
  setText(part("user"), turn.question);
  part("thinking").hidden = !turn.reasoning;
  setText(part("thinking summary"), isRunning && !turn.answer ? "Thinking…" : "Thinking");
  setText(part("reasoning"), turn.reasoning);
  update(part("text"), [turn.answer], (text) => showMarkdown(text, turn.answer));
  setText(part("error"), isLast || turn.ending === "failed" ? problemOf(chat, turn) : "");
  setText(part("note"), isRunning ? (turn.answer || turn.reasoning ? "Writing…" : "Waiting for the first token…") : noteOf(turn));
  const state = [turn.ending, isLast, running.has(chat), Boolean(turn.answer), chat.settings.slides];
  update(part("actions"), state, (actions) => {
    if (actions.contains(document.activeElement)) log.focus({ preventScroll: true });
    actions.replaceChildren(...(isRunning ? [] : actionsOf(chat, index)));
  });
}

function follow() {
  if (isFollowing) log.scrollTop = log.scrollHeight;
  lastScrollTop = log.scrollTop;
}

function drawTranscript() {
  const [chat, turns] = [currentChat(), $("turns")];
  if (turns.children.length < chat.turns.length) isFollowing = true;
  log.ariaBusy = running.has(chat);
  $("welcome").hidden = chat.turns.length > 0;
  $("system-shown").hidden = !chat.settings.system.trim();
  setText($("system-text"), chat.settings.system);
  while (turns.children.length > chat.turns.length) turns.lastElementChild.remove();
  while (turns.children.length < chat.turns.length) turns.append($("turn").content.firstElementChild.cloneNode(true));
  chat.turns.forEach((_, index) => drawTurn(turns.children[index], chat, index));
  follow();
}

log.addEventListener("scroll", () => {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  isFollowing = isAtEnd || (isFollowing && log.scrollTop >= lastScrollTop);
  lastScrollTop = log.scrollTop;
});

new ResizeObserver(follow).observe(log);

on("open", () => {
  $("turns").replaceChildren();
  drawTranscript();
});

on("change", (chat) => {
  if (chat === currentChat()) drawTranscript();
});

onGrowth((chat) => {
  if (chat !== currentChat() || isDrawPending) return;
  isDrawPending = true;
  requestAnimationFrame(() => {
    isDrawPending = false;
    drawTranscript();
  });
});
