// Paints the map. Shape says as much as colour: filled is in memory, hollow is on disk, and a dot is a read.

const LABEL_HEIGHT = 16;
const LEAST_DOT_RADIUS = 1.3;

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

// A cell of several experts has the share of them that is in each tier, their greatest heat and all their reads.
function cellsOf(grid, { tiers, heat }, reads) {
  return tiers.flatMap((row, layer) =>
    grid.spans(row.length).map(([first, end]) => {
      const letters = row.slice(first, end);
      const share = (letter) => (letters.split(letter).length - 1) / letters.length;
      return {
        ...grid.box(layer, first),
        host: share("h"),
        device: share("d"),
        heat: first === 0 ? null : Math.max(...heat[layer].slice(first - 1, end - 1)),
        reads: sum(reads[layer].slice(first, end)),
      };
    }),
  );
}

function paintCell(pen, colours, cell, hottest) {
  const gap = Math.min(cell.width, cell.height) >= 10 ? 2 : 1;
  const [x, y, width, height] = [cell.x + gap / 2, cell.y + gap / 2, cell.width - gap, cell.height - gap];
  pen.globalAlpha = 0.3 + 0.7 * (cell.heat === null ? 1 : cell.heat / hottest);
  if (cell.host + cell.device < 1) {
    pen.strokeStyle = colours.disk;
    pen.strokeRect(x + 0.5, y + 0.5, width - 1, height - 1);
  }
  pen.fillStyle = colours.host;
  pen.fillRect(x, y + height * (1 - cell.host - cell.device), width, height * cell.host);
  if (cell.device) {
    pen.fillStyle = colours.device;
    pen.fillRect(x, y + height * (1 - cell.device), width, height * cell.device);
    pen.clearRect(x + width / 2 - 0.5, y, 1, height); // Split in two, unlike the host's.
  }
}

// The dot's area grows with the count.
function paintReads(pen, colours, cell, mostReads) {
  const largest = Math.min(cell.width, cell.height) * 0.36;
  const radius = Math.max(LEAST_DOT_RADIUS, largest * Math.sqrt(Math.min(1, cell.reads / mostReads)));
  Object.assign(pen, { globalAlpha: 1, fillStyle: colours.read, strokeStyle: colours.paper });
  pen.beginPath();
  pen.arc(cell.x + cell.width / 2, cell.y + cell.height / 2, radius, 0, 2 * Math.PI);
  pen.stroke();
  pen.fill();
}

function paintLabels(pen, colours, grid) {
  Object.assign(pen, { globalAlpha: 1, fillStyle: colours.faint, font: "11px system-ui, sans-serif", textBaseline: "middle" });
  const dense = grid.box(0, 0);
  pen.fillText("dense", dense.x, dense.y / 2);
  if (grid.experts) pen.fillText("expert 0", grid.firstExpertX + 1, dense.y / 2);
  pen.textAlign = "right";
  if (grid.experts) pen.fillText(grid.experts - 1, grid.width - 1, dense.y / 2);
  for (let layer = 0; layer < grid.layers; layer += Math.ceil(LABEL_HEIGHT / grid.rowHeight)) {
    pen.fillText(layer, dense.x - 5, grid.box(layer, 0).y + grid.rowHeight / 2);
  }
}

// `reads` has a count for each letter of the status's `tiers`.
export function paintMap(canvas, grid, status, reads) {
  const style = getComputedStyle(canvas);
  const names = ["host", "device", "disk", "read", "paper", "faint"];
  const colours = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
  canvas.style.height = `${grid.height}px`;
  canvas.width = grid.width * devicePixelRatio;
  canvas.height = grid.height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const cells = cellsOf(grid, status, reads);
  // A dense part is used by every token, and would dwarf the experts.
  const scaling = grid.experts ? cells.filter((cell) => cell.heat !== null) : cells;
  const most = (key) => scaling.reduce((greatest, cell) => Math.max(greatest, cell[key]), 1);
  const [hottest, mostReads] = [most("heat"), most("reads")];
  for (const cell of cells) {
    paintCell(pen, colours, cell, hottest);
    if (cell.reads) paintReads(pen, colours, cell, mostReads);
  }
  paintLabels(pen, colours, grid);
}
