// A server with an image model makes pictures, in place of the conversation.

import { postForEvents } from "./api.js";
import { $, button, element, isPlainEnter, setText } from "./dom.js";
import { picture, pictureTray } from "./pictures.js";
import { onStatus } from "./status.js";

const form = $("paint");
const edited = pictureTray("edited", $("easel"), { keepsTransparency: true });
let controller = null; // Of the picture that is being made.

function setRunning(now) {
  controller = now;
  $("paint-send").disabled = Boolean(now);
  $("paint-stop").hidden = !now;
}

function request() {
  const { prompt, size, steps, seed } = form.elements;
  const number = (field) => (field.value === "" ? null : Number(field.value));
  const body = { prompt: prompt.value, size: size.value.trim() || "auto", steps: number(steps), seed: number(seed), stream: true };
  const images = edited.get().map((url) => ({ image_url: url }));
  return images.length ? ["v1/images/edits", { ...body, images }] : ["v1/images/generations", body];
}

function finished(prompt, { b64_json, seed, size }, seconds) {
  const url = `data:image/png;base64,${b64_json}`;
  const download = element("a", { href: url, download: `colibri-${seed}.png` }, "Download");
  const actions = element("div", { className: "actions quiet" }, download, button("Edit this", () => edited.set([url])));
  const note = element("span", { className: "note faint" }, `${size} · seed ${seed} · ${seconds.toFixed(0)} s`);
  return [picture(url, prompt), element("div", { className: "foot" }, actions, note)];
}

async function paint() {
  const [route, body] = request();
  const [bar, state] = [element("progress", { ariaLabel: "Steps" }), element("p", { className: "faint" }, "Reading the prompt…")];
  const result = element("div", { className: "made" }, bar, state);
  const article = element("article", { className: "turn" }, element("div", { className: "user verbatim", dir: "auto" }, body.prompt), result);
  $("no-paintings").hidden = true;
  $("paintings").append(article);
  article.scrollIntoView({ block: "end" });

  function onComment(comment) {
    const [, done, total] = /^step (\d+) of (\d+)$/.exec(comment) ?? [];
    if (!Number(done)) return;
    Object.assign(bar, { max: total, value: done });
    setText(state, done === total ? "Decoding…" : `Step ${done} of ${total}`);
  }

  const startedAt = performance.now();
  setRunning(new AbortController());
  try {
    for await (const event of postForEvents(route, body, controller.signal, onComment)) {
      result.replaceChildren(...finished(body.prompt, event, (performance.now() - startedAt) / 1000));
      result.firstChild.onload = () => article.scrollIntoView({ block: "end" });
      break;
    }
  } catch (error) {
    const isStopped = error.name === "AbortError";
    result.replaceChildren(element("p", { className: isStopped ? "faint" : "error" }, isStopped ? "Stopped" : error.message));
  }
  setRunning(null);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!controller && form.elements.prompt.value.trim()) paint();
});

form.elements.prompt.addEventListener("keydown", (event) => {
  if (!isPlainEnter(event)) return;
  event.preventDefault();
  form.requestSubmit();
});

$("paint-stop").addEventListener("click", () => controller?.abort());

addEventListener("beforeunload", (event) => {
  if (controller) event.preventDefault();
});

onStatus(({ models = [] }) => document.body.classList.toggle("paints", Boolean(models[0]?.abilities.includes("generate_images"))));
