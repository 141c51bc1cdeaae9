// A server whose main model cannot chat says what its models are for, in place of the conversation.

import { $, element } from "./dom.js";
import { onStatus } from "./status.js";

const USES = {
  embed: {
    kind: "An embedder: it turns texts into vectors.",
    route: "v1/embeddings",
    body: { input: ["A first text", "A second text"] },
  },
  rerank: {
    kind: "A reranker: it orders documents by how well they answer a query.",
    route: "v1/rerank",
    body: { query: "What do bees eat?", documents: ["Nectar and pollen.", "Disks are slow."] },
  },
  decide: {
    kind: "A decision model: it answers closed questions about a text.",
    route: "v1/systemone",
    body: { state: "I was charged twice.", questions: { billing: { type: "noul", instructions: "Is this about billing?" } } },
  },
};

let shown = "";

// The example names no model, so it holds no text but this file's and the page's own address.
function describe({ name, abilities }) {
  const { kind, route, body } = USES[abilities[0]];
  const address = new URL(route, location.href).href.replaceAll("'", "%27");
  const example = `curl '${address}' \\\n  -d '${JSON.stringify(body)}'`;
  return element("div", {}, element("h3", {}, name), element("p", {}, kind), element("pre", { className: "verbatim" }, example));
}

onStatus(({ models = [] }) => {
  if (JSON.stringify(models) === shown) return;
  shown = JSON.stringify(models);
  const canChat = models[0]?.abilities.includes("generate") ?? true;
  document.body.classList.toggle("no-chat", !canChat);
  $("uses").replaceChildren(...(canChat ? [] : models.filter(({ abilities }) => USES[abilities[0]]).map(describe)));
});
