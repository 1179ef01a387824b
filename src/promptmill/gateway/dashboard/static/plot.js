import { compact, whole } from "./format.js";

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

// Draws one series of the history. Returns the words for the sample under the pointer, if there is one.
export function plot(svg, history, series, pointerX) {
  const width = svg.clientWidth - LEFT - RIGHT, height = svg.clientHeight - TOP - BOTTOM;
  const now = history.at(-1)?.time ?? 0;
  const span = SPANS_S.find((seconds) => seconds >= now - (history[0]?.time ?? 0)) ?? SPANS_S.at(-1);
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
  let reading = "";
  if (samples.length) {
    const points = samples.map((sample) => `${x(sample.time)},${y(sample[series])}`).join(" ");
    const marked = samples.find((sample) => x(sample.time) >= (pointerX ?? Infinity)) ?? samples.at(-1);
    shapes.push(
      shape("polygon", { class: "area", points: `${x(samples[0].time)},${y(0)} ${points} ${x(now)},${y(0)}` }),
      shape("polyline", { class: "curve", points }),
      shape("circle", { cx: x(marked.time), cy: y(marked[series]), r: 3.5 }),
    );
    if (pointerX !== null) reading = `${whole(marked[series])} at ${new Date(marked.time * 1000).toLocaleTimeString()}`;
  }
  svg.replaceChildren(...shapes);
  return reading;
}
