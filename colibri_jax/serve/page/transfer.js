// Chats to files and back: one as Markdown to read, or all as JSON to import again.

import { allChats, save } from "./chats.js";
import { counted, element } from "./dom.js";
import { isChat, newId, parse } from "./format.js";

const MOST_FILE_MIB = 32; // Several times what a browser stores.
const DOWNLOAD_MS = 60_000;

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

export function exportMarkdown({ title, settings, turns }) {
  const section = (heading, text) => (text.trim() ? `## ${heading}\n\n${text}\n\n` : "");
  const asked = ({ pictures = [], question }) => [...pictures.map((url) => `![A picture](${url})`), question].join("\n\n");
  const body = turns.map((turn) => section("You", asked(turn)) + section("Thinking", turn.reasoning) + section("Answer", turn.answer));
  const name = title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim().replaceAll(" ", "-") || "chat";
  download(`${name}.md`, "text/markdown", `# ${title}\n\n${section("System prompt", settings.system)}${body.join("")}`);
}

export function exportAll() {
  download("colibri-chats.json", "application/json", JSON.stringify(allChats(), null, 1));
}

// Resolves to what to tell the user. A chat that is here already is never replaced.
export async function importAll(file) {
  if (file.size > MOST_FILE_MIB * 2 ** 20) return `${file.name} is over ${MOST_FILE_MIB} MiB, so nothing was imported.`;
  const found = parse(await file.text());
  if (!Array.isArray(found) || !found.every(isChat)) {
    return `${file.name} is not a file from "Export all", or is from a newer version of colibri. Nothing was imported.`;
  }
  const contentOf = ({ title, turns }) => JSON.stringify([title, turns]);
  const known = new Set(allChats().map(contentOf));
  const added = found.filter((chat) => chat.turns.length && !known.has(contentOf(chat)));
  for (const chat of added) save({ ...chat, id: newId() });
  return `Imported ${counted(added.length, "chat")} of ${found.length}.` + (added.length < found.length ? " The others were here already." : "");
}
