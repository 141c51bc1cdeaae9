// The chat. Whatever the model or the user wrote enters the page as text nodes only.

import { $, call, events } from "./api.js";

let history = [];
let running = null; // The AbortController of the answer that is being written.

function add(parent, className, text = "") {
  const element = Object.assign(document.createElement("div"), { className, textContent: text });
  return parent.appendChild(element);
}

// The log follows the answer, unless the user has scrolled up.
function following(change) {
  const log = $("messages");
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function summary({ usage, timings, dropped_messages, choices }) {
  return [
    `${usage.completion_tokens} tokens` + (timings.decode_tok_s ? ` at ${timings.decode_tok_s.toFixed(1)} tok/s` : ""),
    `first after ${timings.ttft_s.toFixed(1)} s`,
    timings.cached_tokens && `${timings.cached_tokens} of ${usage.prompt_tokens} prompt tokens reused`,
    dropped_messages && `${dropped_messages} old messages left out`,
    choices[0].finish_reason === "length" && "cut off at its limit",
  ].filter(Boolean).join(" · ");
}

async function ask(question) {
  const own = history; // "New chat" puts another in its place.
  const messages = [...own, { role: "user", content: question }];
  add($("messages"), "user", question);
  const turn = add($("messages"), "assistant");
  const [reasoning, text, note] = [add(turn, "reasoning"), add(turn, "text"), add(turn, "note", "…")];
  turn.scrollIntoView({ block: "nearest" });
  running = new AbortController();
  $("send").textContent = "Stop";
  try {
    const body = JSON.stringify({ model: "colibri", messages, stream: true, model_sampling: true });
    for await (const chunk of events(await call("v1/chat/completions", { method: "POST", body, signal: running.signal }))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const { content, reasoning_content } = chunk.choices[0].delta;
      following(() => {
        if (reasoning_content) reasoning.append(reasoning_content);
        if (content) text.append(content);
        note.textContent = chunk.usage ? summary(chunk) : "";
      });
    }
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    following(() => (note.textContent = wasStopped ? "stopped" : error.message));
    note.classList.toggle("error", !wasStopped);
    if (!wasStopped && !text.textContent) $("prompt").value ||= question;
  }
  const answer = { role: "assistant", content: text.textContent, reasoning_content: reasoning.textContent };
  if (answer.content) own.push(messages.at(-1), answer);
  running = null;
  $("send").textContent = "Send";
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const question = $("prompt").value.trim();
  $("prompt").value = "";
  if (question) ask(question);
});

$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("ask").requestSubmit();
});

$("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  $("messages").replaceChildren();
  $("prompt").focus();
});
