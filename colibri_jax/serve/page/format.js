// A chat as it is stored and exported. checkpoints/records.md describes the format.

export const VERSION = 1;
export const PICTURES_VERSION = 2; // Only a chat that has had pictures, so that older pages open all others.
export const NO_SETTINGS = { system: "", sampling: {}, slides: false };

const isText = (value) => typeof value === "string";

export function newId() {
  // crypto.randomUUID is missing over plain HTTP.
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function newChat(settings) {
  return { version: VERSION, id: newId(), title: "", updated_at: Date.now(), settings, left_out: 0, turns: [] };
}

export function newTurn(question) {
  return { question, answer: "", reasoning: "", ending: "unfinished", note: "" };
}

export function isSettings(value) {
  return isText(value?.system) && value.sampling instanceof Object && typeof value.slides === "boolean";
}

function isTurn(value) {
  const isPicture = (url) => isText(url) && url.startsWith("data:image/");
  const hasTexts = Object.keys(newTurn("")).every((key) => isText(value?.[key]));
  return hasTexts && (value.pictures === undefined || (Array.isArray(value.pictures) && value.pictures.every(isPicture)));
}

export function isChat(value) {
  return (
    [VERSION, PICTURES_VERSION].includes(value?.version) &&
    isText(value.id) &&
    isText(value.title) &&
    Number.isFinite(value.updated_at) &&
    Number.isInteger(value.left_out) &&
    isSettings(value.settings) &&
    Array.isArray(value.turns) &&
    value.turns.every(isTurn)
  );
}

// Null if the text is not JSON.
export function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
