// The dialog for a chat's system prompt and sampling. A field's name is that of the request's parameter.

import { currentChat, setSettings } from "./chats.js";
import { $ } from "./dom.js";

const form = $("settings-form");
const samplingFields = [...$("sampling").elements];

const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value === "true");

$("open-settings").addEventListener("click", () => {
  const { system, sampling, slides } = currentChat().settings;
  form.elements.system.value = system;
  form.elements.slides.checked = slides;
  for (const field of samplingFields) field.value = sampling[field.name] ?? "";
  $("settings").showModal();
});

form.addEventListener("submit", () => {
  const given = samplingFields.filter((field) => field.value !== "");
  const sampling = Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
  setSettings(currentChat(), { system: form.elements.system.value, sampling, slides: form.elements.slides.checked });
});

$("settings-cancel").addEventListener("click", () => $("settings").close());
