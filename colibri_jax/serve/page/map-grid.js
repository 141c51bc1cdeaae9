// Where the map's cells lie. A row is a layer. Its part 0 is the dense part, and part 1 + N is expert N.

const LEFT = 24; // For the layers' numbers.
const TOP = 18;
const DENSE_WIDTH = 34;
const DENSE_GAP = 6;
const LEAST_CELL = 7; // A smaller one could not show a mark, so neighbouring experts share a cell.
const TALLEST_ROW = 28;

export class Grid {
  constructor(tiers, width, wantedHeight) {
    this.layers = tiers.length;
    this.experts = Math.max(...tiers.map((row) => row.length)) - 1;
    this.firstExpertX = LEFT + DENSE_WIDTH + DENSE_GAP;
    const room = Math.max(width - this.firstExpertX, LEAST_CELL);
    this.expertsPerCell = Math.max(1, Math.ceil(this.experts / Math.floor(room / LEAST_CELL)));
    this.cellWidth = room / Math.max(1, Math.ceil(this.experts / this.expertsPerCell));
    this.rowHeight = Math.min(TALLEST_ROW, Math.max(LEAST_CELL, Math.floor((wantedHeight - TOP) / this.layers)));
    this.width = width;
    this.height = TOP + this.layers * this.rowHeight;
  }

  // The cell that holds a part.
  box(layer, part) {
    const y = TOP + layer * this.rowHeight;
    if (part === 0) return { x: LEFT, y, width: this.experts ? DENSE_WIDTH : this.width - LEFT, height: this.rowHeight };
    const column = Math.floor((part - 1) / this.expertsPerCell);
    return { x: this.firstExpertX + column * this.cellWidth, y, width: this.cellWidth, height: this.rowHeight };
  }

  // The parts of each cell of a row that has `count` parts, as arguments for `slice`.
  spans(count) {
    const spans = [[0, 1]];
    for (let first = 1; first < count; first += this.expertsPerCell) spans.push([first, Math.min(first + this.expertsPerCell, count)]);
    return spans;
  }

  // What lies at a point. It may be beyond the map's ends.
  at(x, y) {
    const part = 1 + Math.floor(((x - this.firstExpertX) / this.cellWidth) * this.expertsPerCell);
    return { layer: Math.floor((y - TOP) / this.rowHeight), part };
  }
}
