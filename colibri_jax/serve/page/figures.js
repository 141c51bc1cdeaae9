// The engine's figures.

import { $, setText } from "./dom.js";
import { onStatus } from "./status.js";

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(2)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

onStatus((now, before) => {
  const gained = (key) => now[key] - before[key];
  const rate = (key) => gained(key) / (gained("at_s") || 1);
  // An idle server shows the hit rate since its start.
  const [missed, used] = ["missed_bytes", "used_bytes"].map((key) => (gained("used_bytes") ? gained(key) : now[key]));
  setText($("model"), now.model);
  const canChat = now.models?.[0].abilities.includes("generate") ?? true;
  const speed = `${canChat ? rate("generated_tokens").toFixed(1) : Math.round(rate("encoded_tokens"))} tok/s`;
  setText($("speed"), now.models?.[0].abilities.includes("generate_images") ? "–" : speed);
  setText($("hit-rate"), used ? `${Math.round(100 * (1 - missed / used))}%` : "–");
  setText($("disk-rate"), `${size(rate("read_bytes"))}/s`);
  setText($("answers"), now.running + (now.waiting ? `, ${now.waiting} waiting` : ""));
  setText($("memory-text"), `${size(now.rss_bytes)} of ${size(now.budget_bytes)}`);
  $("memory-bar").value = now.rss_bytes / now.budget_bytes;
});
