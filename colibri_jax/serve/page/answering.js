// Asking the model, and writing its answer into a chat's last turn.

import { postForEvents } from "./api.js";
import { open, openNew, currentChat, running, save } from "./chats.js";
import { counted } from "./dom.js";
import { PICTURES_VERSION, newId, newTurn } from "./format.js";
import { latestStatus } from "./status.js";

const SAVE_EVERY_MS = 2000;
const TITLE_CHARACTERS = 60;

let growthListener = () => {};

// `listener` gets the chat whenever its last turn has grown.
export function onGrowth(listener) {
  growthListener = listener;
}

// A turn without an answer is not sent, since many templates want the roles to alternate.
const earlierTurns = (chat) => chat.turns.slice(0, -1).filter((turn) => turn.answer);

export const canLeaveOut = (chat) => !chat.settings.slides && earlierTurns(chat).length > 0;

function partsOf({ pictures, question }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return question ? [...parts, { type: "text", text: question }] : parts;
}

function request(chat, isContinued) {
  const { system, sampling, slides } = chat.settings;
  const asked = (turn) => ({ role: "user", content: turn.pictures ? partsOf(turn) : turn.question });
  const answered = (turn) => ({ role: "assistant", content: turn.answer, reasoning_content: turn.reasoning });
  const last = chat.turns.at(-1);
  const messages = [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...earlierTurns(chat).flatMap((turn) => [asked(turn), answered(turn)]),
    asked(last),
    ...(isContinued ? [answered(last)] : []),
  ];
  const options = { stream: true, model_sampling: true, truncation: slides ? "auto" : "disabled" };
  return { ...sampling, model: "colibri", messages, continue_final_message: isContinued, ...options };
}

function summary({ usage, timings }) {
  const speed = timings.decode_tok_s ? ` at ${timings.decode_tok_s.toFixed(1)} tok/s` : "";
  const parts = [counted(usage.completion_tokens, "token") + speed];
  if (timings.ttft_s) parts.push(`first after ${timings.ttft_s.toFixed(1)} s`);
  if (timings.cached_tokens) parts.push(`${timings.cached_tokens} of ${usage.prompt_tokens} prompt tokens reused`);
  return parts.join(" · ");
}

function finish(chat, turn, chunk) {
  const isCut = chunk.choices[0].finish_reason === "length";
  const isFull = chunk.usage.total_tokens >= latestStatus()?.context;
  turn.ending = isCut ? (isFull ? "context" : "length") : "done";
  turn.note = summary(chunk);
  const lastLeftOut = earlierTurns(chat)[Math.ceil(chunk.dropped_messages / 2) - 1];
  chat.left_out = chat.turns.indexOf(lastLeftOut) + 1;
}

function fail(turn, error) {
  if (error.name === "AbortError") Object.assign(turn, { ending: "stopped", note: "" });
  else if (error.code === "context_length_exceeded") Object.assign(turn, { ending: "too_long", note: "" });
  else Object.assign(turn, { ending: "failed", note: error.message });
}

// An answer that the turn has already is continued, or else replaced once the new one begins.
export async function answer(chat, { isContinued = false } = {}) {
  if (running.has(chat)) return;
  const turn = chat.turns.at(-1);
  const controller = new AbortController();
  running.set(chat, controller);
  const oldEnding = { ending: turn.ending, note: turn.note };
  Object.assign(turn, { ending: "unfinished", note: "" });
  chat.updated_at = Date.now();
  save(chat);
  const saving = setInterval(() => save(chat), SAVE_EVERY_MS);
  let isOldAnswer = !isContinued;
  try {
    for await (const chunk of postForEvents("v1/chat/completions", request(chat, isContinued), controller.signal)) {
      const { content, reasoning_content } = chunk.choices[0].delta;
      if (isOldAnswer && (content || reasoning_content || chunk.usage)) {
        Object.assign(turn, { answer: "", reasoning: "" });
        isOldAnswer = false;
      }
      turn.answer += content ?? "";
      turn.reasoning += reasoning_content ?? "";
      if (chunk.usage) finish(chat, turn, chunk);
      growthListener(chat);
    }
  } catch (error) {
    const isRetryCalledOff = controller.signal.aborted && isOldAnswer && turn.answer;
    if (isRetryCalledOff) Object.assign(turn, oldEnding);
    else fail(turn, error);
  }
  clearInterval(saving);
  running.delete(chat);
  save(chat);
}

const titleFor = (question) => [...question.trim().replace(/\s+/g, " ")].slice(0, TITLE_CHARACTERS).join("");

export function ask(chat, question, pictures = []) {
  chat.title ||= titleFor(question) || "A picture";
  chat.turns.push(pictures.length ? { ...newTurn(question), pictures } : newTurn(question));
  if (pictures.length) chat.version = PICTURES_VERSION;
  answer(chat);
}

// Editing any question but the last starts a copy of the chat, so that the later turns are not lost.
export function askInstead(chat, index, question) {
  const isLast = index === chat.turns.length - 1;
  const edited = isLast ? chat : { ...structuredClone(chat), id: newId(), title: `${chat.title} (edited)` };
  if (index === 0 && edited.title === titleFor(chat.turns[0].question)) edited.title = "";
  const [{ pictures }] = edited.turns.splice(index);
  edited.left_out = Math.min(edited.left_out, index);
  ask(edited, question, pictures);
  if (!isLast) open(edited);
}

export function askInNewChat({ settings, turns }) {
  openNew();
  currentChat().settings = settings;
  ask(currentChat(), turns.at(-1).question, turns.at(-1).pictures);
}

export function leaveOutAndAnswer(chat, options) {
  chat.settings = { ...chat.settings, slides: true };
  answer(chat, options);
}

addEventListener("pagehide", () => {
  for (const chat of running.keys()) save(chat);
});
