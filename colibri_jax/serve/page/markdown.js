// An answer's Markdown as elements. HTML in it stays text, and an image becomes a link, so nothing is fetched.

import { copyButton } from "./clipboard.js";
import { element, setText } from "./dom.js";
import DOMPurify from "./vendor/dompurify/purify.es.mjs";
import { Marked } from "./vendor/marked/marked.esm.js";

const MOST_CHARACTERS = 200_000; // A longer answer is shown as it was written.
const ALLOWED = {
  ALLOWED_TAGS: "p br hr h1 h2 h3 h4 h5 h6 em strong del code pre blockquote ul ol li a table thead tbody tr th td".split(" "),
  ALLOWED_ATTR: ["href", "start", "align", "class"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  ALLOW_DATA_ATTR: false,
  ALLOW_ARIA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

// LaTeX between \( \) or \[ \] is shown as it was written. Markdown would take its backslashes and asterisks.
const FORMULA = /^\\[([][^]{1,2000}?\\[)\]]/;
const formula = {
  name: "formula",
  level: "inline",
  tokenizer(text) {
    const [raw] = FORMULA.exec(text) ?? [];
    return raw && { type: "codespan", raw, text: raw };
  },
};

const marked = new Marked({
  extensions: [formula],
  breaks: true,
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    image({ href, text }) {
      const label = `image: ${text || href}`;
      return this.link({ href, text: label, tokens: [{ type: "text", raw: label, text: label }] });
    },
  },
});

const htmlOf = new WeakMap(); // What each block's element was made from.

function addCopyButton(pre) {
  const code = pre.querySelector("code");
  const language = code.className.replace("language-", "");
  code.removeAttribute("class");
  const copy = copyButton("Copy code", () => code.textContent.replace(/\n$/, ""));
  const frame = element("div", { className: "code" }, element("div", { className: "bar" }, element("span", {}, language), copy));
  pre.replaceWith(frame);
  frame.append(pre);
}

function blockElement(html) {
  const block = element("div", {}, DOMPurify.sanitize(html, ALLOWED));
  for (const link of block.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  block.querySelectorAll("pre").forEach(addCopyButton);
  htmlOf.set(block, html);
  return block;
}

// A code block that grows keeps its elements, so that a click on its button and its scroll position survive.
function replaceBlock(old, made) {
  const [oldCode, newCode] = [old, made].map((block) => block.querySelector(":scope > .code"));
  if (!oldCode || !newCode) return old.replaceWith(made);
  for (const part of ["span", "code"]) setText(oldCode.querySelector(part), newCode.querySelector(part).textContent);
  htmlOf.set(old, htmlOf.get(made));
}

// The HTML of each block, or null if the text is too long or too deeply nested.
function blocksOf(text) {
  if (text.length > MOST_CHARACTERS) return null;
  try {
    return marked.lexer(text).map((token) => marked.parser([token])).filter(Boolean);
  } catch {
    return null;
  }
}

// Blocks that have not changed since the last call are left alone, and so is the user's selection in them.
export function showMarkdown(target, text) {
  const blocks = blocksOf(text);
  if (!blocks) return target.replaceChildren(element("div", { className: "verbatim" }, text));
  blocks.forEach((html, index) => {
    const old = target.children[index];
    if (!old) target.append(blockElement(html));
    else if (htmlOf.get(old) !== html) replaceBlock(old, blockElement(html));
  });
  while (target.children.length > blocks.length) target.lastChild.remove();
}
