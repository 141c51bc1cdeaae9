// Pictures that are pasted, dropped or picked for the next request.

import { $, button, element, setNotice } from "./dom.js";

const MOST_FILE_MIB = 64;
const MOST_PICTURES = 16;
// A chat keeps its pictures in the browser's storage, which has about 5 MB. So a larger one is scaled down.
const KEPT_AS_IT_IS_BYTES = 256 * 1024;
const KEPT_SIDE = 1568;
const PLAIN_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

export const picture = (src, alt) => element("img", { src, alt });

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

// With `keepsTransparency`, it becomes a PNG. Otherwise it lies on white, as a language model would see it.
async function prepared(file, keepsTransparency) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= KEPT_AS_IT_IS_BYTES && PLAIN_TYPES.includes(file.type)) return dataUrlOf(file);
  const scale = Math.min(KEPT_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(Math.round(side * scale), 1));
  const context = element("canvas", { width, height }).getContext("2d");
  const isPng = keepsTransparency && file.type !== "image/jpeg";
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  if (!isPng) context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return context.canvas.toDataURL(isPng ? "image/png" : "image/jpeg", 0.88);
}

// `name` starts the ids of its list, its notice, its button and its file input. `refusal` gives a text, or nothing.
export function pictureTray(name, area, { keepsTransparency = false, refusal = () => "" } = {}) {
  let pictures = [];

  function show(changed) {
    pictures = changed;
    const item = (url, index) => {
      const remove = () => show(pictures.filter((_, other) => other !== index));
      return element("li", {}, picture(url, `Picture ${index + 1}`), button("×", remove, { ariaLabel: `Remove picture ${index + 1}` }));
    };
    $(`${name}-list`).replaceChildren(...pictures.map(item));
  }

  async function add(files) {
    const say = (text) => setNotice(`${name}-notice`, text);
    say(refusal());
    for (const file of refusal() ? [] : files) {
      if (pictures.length >= MOST_PICTURES) return say(`One message takes ${MOST_PICTURES} pictures at most.`);
      if (file.size > MOST_FILE_MIB * 2 ** 20) return say(`${file.name} is over ${MOST_FILE_MIB} MiB, the limit.`);
      try {
        const url = await prepared(file, keepsTransparency);
        show([...pictures, url]);
      } catch {
        say(`${file.name} is no picture that this browser can read. Save it as PNG or JPEG.`);
      }
    }
  }

  // What is copied from a spreadsheet or a document is text, and comes with a picture of itself.
  area.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
    event.preventDefault();
    add([...files]);
  });
  for (const kind of ["dragover", "drop"]) {
    area.addEventListener(kind, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      event.stopPropagation();
      if (kind === "drop") add([...event.dataTransfer.files]);
    });
  }
  const input = $(`${name}-file`);
  $(`${name}-add`).addEventListener("click", () => input.click());
  input.addEventListener("change", () => add([...input.files]).then(() => (input.value = "")));
  return { get: () => pictures, set: show };
}
