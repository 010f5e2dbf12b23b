// A line chart over steps. A series is { name, color, points: [[step, value]] }, and may have:
//   marks: drawn as diamonds with no line;  thin: drawn lighter;  target(point): where a click on it leads.

import { apart, empty, h, mean, number, put, svg } from "./dom.js";

const MARGIN = { right: 12, top: 8, bottom: 20 };
const SMOOTH_FROM = 40;

export const color = (index) => `var(--series-${index % 8})`;

export function points(rows, read) {
  return rows.map((row) => [row.step, read(row), row]).filter(([, value]) => Number.isFinite(value));
}

export function chart(label, all, { height = 110, fromZero = false } = {}) {
  const series = all.filter((one) => one.points.length);
  if (!series.length) return empty("No steps yet.");
  const box = h("div", { class: series.some((one) => one.target) ? "chart linked" : "chart" });
  box.style.height = `${height}px`;
  new ResizeObserver(([{ contentRect }]) => {
    if (contentRect.width) put(box, draw(label, series, contentRect.width, height, fromZero));
  }).observe(box);
  return [box, all.length > 1 && h("div", { class: "row legend" }, series.map((one) => h("span", {}, key(one))))];
}

function key(one) {
  return [h("span", { style: { color: one.color } }, one.marks ? "◇ " : "● "), one.name];
}

function ticks(low, high, most, least = 0) {
  const rough = Math.max((high - low) / most, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const size = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / size);
  return Array.from({ length: Math.ceil(high / size) - first + 1 }, (_, at) => (first + at) * size);
}

function smoothed(line) {
  const reach = Math.ceil(line.length / SMOOTH_FROM);
  return line.map(([step], at) => [step, mean(line.slice(Math.max(0, at - reach), at + reach + 1).map((p) => p[1]))]);
}

function draw(label, series, width, height, fromZero) {
  const every = series.flatMap((one) => one.points);
  const steps = [...new Set(every.map(([step]) => step))].sort((a, b) => a - b);
  const values = [...every.map(([, value]) => value), ...(fromZero ? [0] : [])];
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const flat = high - low <= Math.abs(high) * 1e-6;
  const levels = ticks(low, flat ? low + (Math.abs(low) || 1) : high, height > 150 ? 6 : 3);
  const [first, last] = [steps[0], Math.max(steps.at(-1), steps[0] + 1)];
  const format = apart(levels);
  const left = Math.max(46, 12 + 7 * Math.max(...levels.map((level) => format(level).length)));
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = (step) => left + ((step - first) / (last - first)) * (right - left);
  const y = (value) => bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (bottom - MARGIN.top);

  function shape(one) {
    const line = (line, kind) =>
      svg("polyline", {
        class: kind,
        points: line.map(([step, value]) => `${x(step)},${y(value)}`).join(" "),
        style: one.thin ? { "stroke-width": 1.2, opacity: 0.8 } : {},
      });
    if (one.marks) {
      return one.points.map(([step, value]) => svg("path", { class: "mark", d: `M${x(step)},${y(value) - 5}l5,5-5,5-5-5z` }));
    }
    if (steps.length > SMOOTH_FROM && one.points.length > SMOOTH_FROM / 2) return [!one.thin && line(one.points, "raw"), line(smoothed(one.points))];
    const dots = one.points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: one.thin ? 1.5 : 2.5 }));
    return [line(one.points), dots];
  }

  const cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: bottom, visibility: "hidden" });
  const readout = h("div", { class: "readout", role: "status", hidden: "" });
  let chosen = steps.length - 1;
  const atChosen = () => series.flatMap((one) => one.points.filter(([step]) => step === steps[chosen]).map((p) => [one, p]));

  function choose(index) {
    chosen = Math.max(0, Math.min(steps.length - 1, index));
    const across = x(steps[chosen]);
    for (const name of ["x1", "x2"]) cursor.setAttribute(name, across);
    cursor.setAttribute("visibility", "visible");
    put(readout, h("b", {}, `Step ${steps[chosen]}`), atChosen().map(([one, p]) => h("div", {}, key(one), ` ${number(p[1], 4)}`)));
    readout.style.inset = across > width / 2 ? `0 ${width - across + 10}px auto auto` : `0 auto auto ${across + 10}px`;
    readout.hidden = false;
  }

  function hide() {
    readout.hidden = true;
    cursor.setAttribute("visibility", "hidden");
  }

  function follow(event) {
    const across = event.clientX - picture.getBoundingClientRect().left;
    const distances = steps.map((step) => Math.abs(x(step) - across));
    choose(distances.indexOf(Math.min(...distances)));
  }

  /** Where several series have a point at this step, the one nearest to `down` wins, or else the last drawn. */
  function open(down) {
    const distance = ([, point]) => (down === undefined ? 0 : Math.abs(y(point[1]) - down));
    const [nearest] = atChosen().filter(([one]) => one.target).reverse().sort((a, b) => distance(a) - distance(b));
    if (nearest) location.hash = nearest[0].target(nearest[1][2]);
  }

  const picture = svg(
    "svg",
    {
      height,
      role: "img",
      "aria-label": `${label} by step`,
      tabindex: 0,
      onpointermove: follow,
      onpointerleave: hide,
      onblur: hide,
      onclick(event) {
        follow(event);
        open(event.clientY - picture.getBoundingClientRect().top);
      },
      onkeydown({ key }) {
        if (key === "Enter") open();
        else if (key === "ArrowLeft" || key === "ArrowRight") choose(chosen + (key === "ArrowLeft" ? -1 : 1));
      },
    },
    levels.map((level) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, format(level)),
    ]),
    ticks(first, last, width / 70, 1)
      .filter((step) => step >= first && step <= last)
      .map((step) => svg("text", { x: Math.min(x(step), width - 16), y: height - 4, "text-anchor": "middle" }, number(step))),
    cursor,
    series.map((one) => svg("g", { style: { color: one.color } }, shape(one))),
  );
  return [picture, readout];
}
