// Polls the server's status, and says when what is shown of it is no longer live.

import { getJson } from "./api.js";
import { $, setNotice, setText } from "./dom.js";
import { showKeyForm } from "./key.js";

const RECENT_S = 3;
const EVERY_MS = 500;
const HUNG_AFTER_MS = 6000; // A busy server may hold a request back for two seconds.
const STALLED_AFTER_S = 60;
const HUNG = "The server is not responding. It may be suspended, or short of memory.";

const recent = []; // The statuses of the last RECENT_S seconds, and the one before.
const listeners = [];
let heardAt = null;
let progressed = { work: "", at_s: 0 };

export const latestStatus = () => recent.at(-1);

// `listener` gets each status of a loaded model, and the status of about RECENT_S seconds before it.
export function onStatus(listener) {
  listeners.push(listener);
}

function showState(state, notice, isLive) {
  setText($("state"), state);
  $("state").classList.toggle("alarm", Boolean(notice));
  setNotice("server-notice", notice);
  $("engine").classList.toggle("stale", !isLive);
  setNotice("stale-notice", isLive || !heardAt ? "" : `Not live: these figures are from ${heardAt.toLocaleTimeString()}.`);
}

function remember(status) {
  const last = latestStatus();
  const isAfterGap = status.started_at !== last?.started_at || status.at_s - last.at_s > HUNG_AFTER_MS / 1000;
  if (isAfterGap) recent.length = 0;
  recent.push(status);
  while (recent.length > 2 && status.at_s - recent[1].at_s >= RECENT_S) recent.shift();
  heardAt = new Date();
}

// HTTP has a thread of its own, and goes on answering if the engine hangs.
function isStalled({ running, generated_tokens, used_bytes, read_bytes, progress, started_at, at_s }) {
  const work = JSON.stringify([running, generated_tokens, used_bytes, read_bytes, progress, started_at]);
  if (work !== progressed.work) progressed = { work, at_s };
  return running > 0 && at_s - progressed.at_s >= STALLED_AFTER_S;
}

function stateOf({ status, running, progress: { stage, done, total } }) {
  if (stage && (status === "loading" || running)) return `${stage} ${Math.floor((100 * done) / total)}%`;
  if (status === "draining") return "shutting down";
  return running ? "answering" : status;
}

function showStatus(status) {
  showKeyForm(false);
  if (!status.tiers) return showState(stateOf(status), "", false);
  remember(status);
  if (isStalled(status)) {
    showState("no progress", `The engine has shown no progress for ${STALLED_AFTER_S} seconds. It may be compiling, or waiting for its disk.`, true);
  } else {
    showState(stateOf(status), "", true);
  }
  for (const listener of listeners) listener(status, recent[0]);
}

function showFailure(error) {
  const retrying = "The page reconnects by itself.";
  showKeyForm(error.code === "invalid_api_key");
  if (error.code === "invalid_api_key") showState("needs a key", error.message, false);
  else if (error.name === "AbortError") showState("not responding", `${HUNG} ${retrying}`, false);
  else showState("no connection", `${error.message} ${retrying}`, false);
}

export async function poll() {
  try {
    if (document.hidden) return;
    const controller = new AbortController();
    const timer = setTimeout(() => controller.abort(), HUNG_AFTER_MS);
    await getJson("status", controller.signal).then(showStatus, showFailure);
    clearTimeout(timer);
  } finally {
    setTimeout(poll, EVERY_MS);
  }
}
