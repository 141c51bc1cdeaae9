// The list of chats, and what can be done to one.

import { allChats, currentChat, on, open, openNew, remove, running, save } from "./chats.js";
import { focusBox } from "./composer.js";
import { $, button, element, setNotice, setText } from "./dom.js";
import { askForText } from "./text-dialog.js";
import { exportAll, exportMarkdown, importAll } from "./transfer.js";
import { showView } from "./views.js";

let drawn = "";

// The column is shown first, since what is hidden cannot be measured.
function goTo(openChat) {
  showView("chat");
  openChat();
  focusBox();
}

function row(chat) {
  const choose = () => goTo(() => open(chat));
  const properties = { title: chat.title, ariaCurrent: String(chat === currentChat()), className: running.has(chat) ? "running" : "" };
  return element("li", {}, button(chat.title, choose, properties));
}

function draw() {
  const [chats, current] = [allChats(), currentChat()];
  setText($("title"), current.title || "New chat");
  document.title = current.title ? `${current.title} · colibri` : "colibri";
  $("chat-actions").hidden = !current.turns.length;
  $("export-all").disabled = !chats.length;
  $("no-chats").hidden = chats.length > 0;
  const state = JSON.stringify([current.id, chats.map((chat) => [chat.id, chat.title, running.has(chat)])]);
  if (state !== drawn) $("chat-list").replaceChildren(...chats.map(row)); // Drawing it anew loses the focus.
  drawn = state;
}

$("new-chat").addEventListener("click", () => goTo(openNew));

$("rename").addEventListener("click", async () => {
  const chat = currentChat();
  const title = await askForText({ title: "Rename the chat", text: chat.title, action: "Save" });
  if (!title) return;
  chat.title = title.trim().replace(/\s+/g, " ");
  save(chat);
});

$("delete").addEventListener("click", () => {
  if (confirm(`Delete "${currentChat().title}"? This cannot be undone.`)) remove(currentChat());
});

$("export").addEventListener("click", () => exportMarkdown(currentChat()));
$("export-all").addEventListener("click", exportAll);
$("import").addEventListener("click", () => $("import-file").click());
$("import-file").addEventListener("change", async ({ target }) => {
  if (target.files.length) setNotice("chats-notice", await importAll(target.files[0]));
  target.value = "";
});

on("open", draw);
on("change", draw);
