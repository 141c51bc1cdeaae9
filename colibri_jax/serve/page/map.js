// The map of layers and experts: what it shows, which part is selected, and that part's caption.

import { $, counted, setText } from "./dom.js";
import { paintMap } from "./map-drawing.js";
import { Grid } from "./map-grid.js";
import { onStatus } from "./status.js";

const TIERS = { h: "in memory", d: "on the device", "-": "on disk" };
const PAGE_EXPERTS = 32;
const KEY_MOVES = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  PageUp: [0, -PAGE_EXPERTS],
  PageDown: [0, PAGE_EXPERTS],
  Home: [0, -Infinity],
  End: [0, Infinity],
};

const canvas = $("map");
let status, recentReads, grid;
let selected = null; // A layer and a part, as map-grid.js counts them.

const clamp = (value, most) => Math.max(0, Math.min(value, most));

function caption() {
  if (!selected) {
    const total = (rows) => rows.flat().reduce((sum, count) => sum + count, 0);
    return `${counted(total(recentReads), "read")} just now, ${total(status.reads).toLocaleString("en")} since the start. Select a cell for its own.`;
  }
  const { layer, part } = selected;
  const place = TIERS[status.tiers[layer][part]];
  const reads = `${counted(recentReads[layer][part], "read")} just now, ${status.reads[layer][part].toLocaleString("en")} since the start.`;
  if (part === 0) return `Layer ${layer}, dense part: ${place}. ${reads}`;
  return `Layer ${layer}, expert ${part - 1}: ${place}, chosen by ${status.heat[layer][part - 1]}% of recent tokens. ${reads}`;
}

function showSelection() {
  if (selected) {
    const layer = clamp(selected.layer, status.tiers.length - 1);
    selected = { layer, part: clamp(selected.part, status.tiers[layer].length - 1) };
  }
  setText($("cell"), caption());
  $("cursor").hidden = !selected || !grid;
  if ($("cursor").hidden) return;
  const { x, y, width, height } = grid.box(selected.layer, selected.part);
  Object.assign($("cursor").style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
}

function select(wanted) {
  selected = wanted;
  showSelection();
  $("pick-layer").value = selected?.layer ?? "";
  $("pick-expert").value = selected?.part ? selected.part - 1 : "";
}

// The caption changes twice a second, so a screen reader hears it only when the user moves.
function announce() {
  $("cursor").scrollIntoView({ block: "nearest" });
  setText($("cell-spoken"), caption());
}

function draw() {
  if (!status) return;
  if (canvas.clientWidth) {
    grid = new Grid(status.tiers, canvas.clientWidth, $("map-frame").clientHeight);
    paintMap(canvas, grid, status, $("reads-over").value === "recent" ? recentReads : status.reads);
    const shared = `A cell holds ${grid.expertsPerCell} experts, and is filled as far as they are in memory.`;
    setText($("grouping"), grid.expertsPerCell > 1 ? shared : "");
    $("pick-expert").parentElement.hidden = !grid.experts;
    $("pick-layer").max = grid.layers - 1;
    $("pick-expert").max = grid.experts - 1;
  }
  $("device-key").hidden = !status.device_bytes;
  showSelection();
}

onStatus((now, before) => {
  status = now;
  recentReads = now.reads.map((row, layer) => row.map((count, part) => count - before.reads[layer][part]));
  draw();
});

for (const type of ["pointerdown", "pointermove"]) {
  canvas.addEventListener(type, (event) => {
    if (grid) select(grid.at(event.offsetX, event.offsetY));
  });
}

canvas.addEventListener("keydown", (event) => {
  const move = KEY_MOVES[event.key];
  if (!grid || event.altKey || !(move || event.key === "Escape")) return;
  event.preventDefault();
  if (!move) select(null);
  else if (!selected) select({ layer: 0, part: 0 });
  else select({ layer: selected.layer + move[0], part: selected.part + move[1] });
  announce();
});

$("pick").addEventListener("input", () => {
  if (!status) return;
  const [layer, expert] = [$("pick-layer"), $("pick-expert")].map((field) => Math.floor(field.valueAsNumber));
  selected = { layer: layer || 0, part: expert + 1 || 0 };
  showSelection();
  announce();
});

$("reads-over").addEventListener("change", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
new ResizeObserver(draw).observe($("map-frame"));
