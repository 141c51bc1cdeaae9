// The engine's figures, and the map of its layers and experts.

import { $, call } from "./api.js";

const EVERY_MS = 500;
const RATES_OVER_S = 3;
const MARGIN = { left: 30, top: 20 };
const DENSE_CELLS = 2.5; // The width of a layer's dense part and of the gap after it, in experts.
const TIERS = { h: ["--host", "in memory"], d: ["--device", "on the device"], "-": ["--disk", "on disk"] };

const recent = []; // The statuses of the last few seconds.

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(2)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

function showFigures(now) {
  const gained = (key) => now[key] - recent[0][key];
  const rate = (key) => gained(key) / (gained("at_s") || 1);
  const [missed, used] = ["missed_bytes", "used_bytes"].map((key) => (gained("used_bytes") ? gained(key) : now[key]));
  $("model").textContent = now.model;
  $("speed").textContent = `${rate("generated_tokens").toFixed(1)} tok/s`;
  $("hit-rate").textContent = used ? `${Math.round(100 * (1 - missed / used))}%` : "–";
  $("disk-rate").textContent = `${size(rate("read_bytes"))}/s`;
  $("answers").textContent = now.running + (now.waiting ? `, ${now.waiting} waiting` : "");
  $("memory-text").textContent = `${size(now.rss_bytes)} of ${size(now.budget_bytes)}`;
  $("memory-bar").value = now.rss_bytes / now.budget_bytes;
  $("device-key").hidden = !now.device_bytes;
}

function layout({ tiers }) {
  const experts = Math.max(...tiers.map((row) => row.length)) - 1;
  const room = $("map").clientWidth - MARGIN.left;
  const width = room / (experts + DENSE_CELLS);
  const height = ($("map").clientHeight - MARGIN.top) / tiers.length;
  return { experts, width, height, first: MARGIN.left + DENSE_CELLS * width, dense: experts ? (DENSE_CELLS - 0.5) * width : room };
}

function drawMap(status) {
  const canvas = $("map"), { experts, width, height, first, dense } = layout(status);
  const style = getComputedStyle(canvas), pen = canvas.getContext("2d");
  const colours = Object.fromEntries(Object.entries(TIERS).map(([letter, [name]]) => [letter, style.getPropertyValue(name)]));
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  const gap = Math.min(2, width / 8, height / 8);

  // What is on disk is hollow where there is room, so that colour is not all that tells the tiers apart.
  function cell(letter, heat, x, y, cellWidth) {
    const [w, h] = [cellWidth - gap, height - gap], rim = Math.min(w, h) / 5;
    pen.fillStyle = colours[letter];
    pen.globalAlpha = 0.18 + 0.82 * Math.min(heat, 1);
    pen.fillRect(x, y, w, h);
    if (letter === "-" && rim >= 1) pen.clearRect(x + rim, y + rim, w - 2 * rim, h - 2 * rim);
  }

  const hottest = Math.max(1, ...status.heat.map((row) => Math.max(0, ...row)));
  status.tiers.forEach((row, layer) => {
    const y = MARGIN.top + layer * height;
    cell(row[0], 1, MARGIN.left, y, dense);
    [...row.slice(1)].forEach((letter, expert) => cell(letter, status.heat[layer][expert] / hottest, first + expert * width, y, width));
  });

  Object.assign(pen, { globalAlpha: 1, fillStyle: style.getPropertyValue("--faint"), font: "12px system-ui, sans-serif", textBaseline: "middle" });
  if (experts) pen.fillText(`${status.tiers.length} layers: the dense part, then experts 0 to ${experts - 1}`, MARGIN.left, 8);
  else pen.fillText(`${status.tiers.length} dense layers`, MARGIN.left, 8);
  pen.textAlign = "right";
  for (let layer = 0; layer < status.tiers.length; layer += Math.ceil(16 / height)) {
    pen.fillText(layer, MARGIN.left - 7, MARGIN.top + (layer + 0.5) * height);
  }
}

function describe({ offsetX, offsetY }) {
  const status = recent.at(-1);
  if (!status) return;
  const { experts, width, height, first } = layout(status);
  const layer = Math.floor((offsetY - MARGIN.top) / height);
  const expert = experts ? Math.max(Math.floor((offsetX - first) / width), -1) : -1;
  const tier = TIERS[status.tiers[layer]?.[expert + 1]]?.[1];
  if (!tier) return;
  $("cell").textContent = expert < 0
    ? `layer ${layer}, dense part: ${tier}`
    : `layer ${layer}, expert ${expert}: ${tier}, chosen by ${status.heat[layer][expert]}% of tokens`;
}

async function refresh() {
  const status = await (await call("status")).json();
  const { stage, done, total } = status.progress;
  const isShown = stage && (status.status === "loading" || status.running);
  $("state").textContent = isShown ? `${stage} ${Math.floor((100 * done) / total)}%` : status.status;
  if (!status.tiers) return;
  if (status.used_bytes < recent.at(-1)?.used_bytes) recent.length = 0; // The server was started again.
  recent.push(status);
  while (recent.length > 2 && status.at_s - recent[1].at_s >= RATES_OVER_S) recent.shift();
  showFigures(status);
  drawMap(status);
}

$("map").addEventListener("pointermove", describe);
for (;;) {
  if (!document.hidden) {
    await refresh().catch((error) => ($("state").textContent = error instanceof TypeError ? "no connection" : error.message));
  }
  await new Promise((resolve) => setTimeout(resolve, EVERY_MS));
}
