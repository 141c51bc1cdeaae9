// Calls to the server. Every failure becomes a ServerError, in words for the user.

import { keyValue } from "./key.js";

const LOST = "The server cannot be reached. Check that colibri serve is still running.";
const CUT = "The connection to the server ended before the answer did.";
const HEADER_TEXT = /^[\x20-\x7e\xa0-\xff]*$/; // fetch refuses any other header.

class ServerError extends Error {
  // `code` is the server's own, or "lost".
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

function keyError(key) {
  const message = key ? "The server did not accept that API key." : "This server needs an API key.";
  return new ServerError(`${message} Enter the one that it was started with.`, "invalid_api_key");
}

// Rejects as `promise` does if the caller aborted it, and otherwise with `message`.
function orLost(promise, message) {
  return promise.catch((error) => {
    throw error.name === "AbortError" ? error : new ServerError(message, "lost");
  });
}

async function call(path, options) {
  const key = keyValue();
  const headers = key && HEADER_TEXT.test(key) ? { authorization: `Bearer ${key}` } : {};
  const response = await orLost(fetch(path, { ...options, headers }), LOST);
  if (response.ok) return response;
  if (response.status === 401) throw keyError(key);
  const body = await response.json().catch(() => null); // A proxy's error is not JSON.
  if (body?.error?.message) throw new ServerError(body.error.message, body.error.code);
  throw new ServerError(`The server, or a proxy before it, answered with HTTP status ${response.status}.`, "lost");
}

export async function getJson(path, signal) {
  return orLost((await call(path, { signal })).json(), LOST);
}

// Yields the JSON of each server-sent event.
export async function* postForEvents(path, body, signal, onComment = () => {}) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { value, done } = await orLost(reader.read(), CUT);
    if (done) throw new ServerError(CUT, "lost");
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith(": ")) onComment(line.slice(": ".length));
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ServerError(event.error.message, event.error.code);
      yield event;
    }
  }
}
