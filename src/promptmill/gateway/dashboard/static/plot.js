import { compact, moment, whole } from "./format.js";

const LEFT = 44, RIGHT = 8, TOP = 8, BOTTOM = 22;
const SPANS_S = [60, 80, 120, 180, 240, 360, 480, 600, 720, 900];

function shape(kind, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", kind);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// The least round number that four equal steps can reach and that holds `most`.
function ceiling(most) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(most, 4)));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((step) => unit * step >= Math.max(most, 4));
}

// No line is drawn across a time about which nothing is known.
function stretches(samples) {
  const found = [];
  for (const sample of samples) {
    if (sample.follows_gap || !found.length) found.push([]);
    found.at(-1).push(sample);
  }
  return found;
}

// Draws one series of the history. Returns the words for the sample under the pointer, if there is one.
export function plot(svg, history, now, series, pointerX) {
  const width = svg.clientWidth - LEFT - RIGHT, height = svg.clientHeight - TOP - BOTTOM;
  if (width <= 0) return ""; // it is hidden
  const span = SPANS_S.find((seconds) => seconds >= now - (history[0]?.time ?? now)) ?? SPANS_S.at(-1);
  const samples = history.filter((sample) => sample.time >= now - span);
  const top = ceiling(Math.max(0, ...samples.map((sample) => sample[series])));
  const x = (time) => LEFT + width * (1 - (now - time) / span);
  const y = (value) => TOP + height * (1 - value / top);

  const shapes = [];
  for (let step = 0; step <= 4; step++) {
    const level = y((top * step) / 4), ago = (span * step) / 4;
    const label = ago ? `−${Math.floor(ago / 60)}:${String(ago % 60).padStart(2, "0")}` : "now";
    shapes.push(
      shape("line", { x1: LEFT, x2: LEFT + width, y1: level, y2: level }),
      shape("text", { x: LEFT - 8, y: level + 4, "text-anchor": "end" }, compact((top * step) / 4)),
      shape("text", { x: x(now - ago), y: y(0) + 18, "text-anchor": ago ? "middle" : "end" }, label),
    );
  }
  for (const stretch of stretches(samples)) {
    const points = stretch.map((sample) => `${x(sample.time)},${y(sample[series])}`).join(" ");
    const [from, to] = [stretch[0], stretch.at(-1)].map((sample) => `${x(sample.time)},${y(0)}`);
    shapes.push(shape("polygon", { class: "area", points: `${from} ${points} ${to}` }), shape("polyline", { class: "curve", points }));
  }
  let reading = "";
  if (samples.length) {
    const marked = samples.find((sample) => x(sample.time) >= (pointerX ?? Infinity)) ?? samples.at(-1);
    shapes.push(shape("circle", { cx: x(marked.time), cy: y(marked[series]), r: 3.5 }));
    if (pointerX !== null) reading = `${whole(marked[series])} at ${moment(marked.time)}`;
  }
  svg.replaceChildren(...shapes);
  return reading;
}
