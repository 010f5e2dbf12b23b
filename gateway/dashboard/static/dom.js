// Elements are built, never parsed from strings, so stored text cannot become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return put(element, children);
}

/** Replaces the element's children. Lists are flattened; false and null are left out. */
export function put(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child !== false && child != null) element.append(child);
  return element;
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const card = (title, ...children) => h("section", { class: "card" }, h("h2", {}, title), children);
export const badge = (text, tone = text) => h("span", { class: `badge ${tone}` }, text);
export const faint = (...children) => h("span", { class: "faint" }, children);
export const empty = (...children) => h("p", { class: "empty" }, children);

export function table(names, rows, attributes = {}) {
  const row = (tag, cells) => h("tr", {}, cells.map((cell) => h(tag, {}, cell)));
  const body = h("tbody", {}, rows.map((cells) => row("td", cells)));
  return h("div", { class: "scroll" }, h("table", attributes, h("thead", {}, row("th", names)), body));
}

export function heading(title, subtitle, figures = {}) {
  const items = Object.entries(figures).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  const words = h("div", {}, h("h1", {}, title), h("p", { class: "row faint" }, subtitle));
  return h("div", { class: "heading" }, words, h("dl", { class: "figures" }, items));
}

export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const href = (page, parameters = {}) => `#/${page}${query(parameters)}`;
export const link = (page, parameters, ...children) => h("a", { href: href(page, parameters) }, children);

/** A handler for a link that acts on this page, and still opens in a new tab with a modifier key. */
export const onPlainClick = (action) => (event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  action();
};

/** A part of the page that is drawn again only when its data change, so that hovering and selecting survive. */
export function slot() {
  const element = h("div", { class: "stack", style: { "align-content": "stretch" } });
  let shown;
  function show(render, ...data) {
    const latest = JSON.stringify(data);
    if (latest !== shown) put(element, render(...data));
    shown = latest;
  }
  return { element, show };
}

const GROUPED = new Intl.NumberFormat("en", { maximumFractionDigits: 20 });

/** With this many significant digits, and with two decimals if that is more. */
export function number(value, digits = 3) {
  if (value == null) return "–";
  if (value === 0) return "0";
  const power = Math.floor(Math.log10(Math.abs(value)));
  if (power < -3 || power >= 15) return Number(value.toPrecision(digits)).toExponential();
  return GROUPED.format(Number(value.toFixed(Math.max(2, digits - 1 - power))));
}

/** A format with as many digits as it takes to tell these values apart. */
export function apart(values) {
  const distinct = (digits) => new Set(values.filter((value) => value != null).map((value) => number(value, digits))).size;
  // Past twelve digits, values differ only by the rounding of their sums.
  const digits = [3, 4, 5, 6, 8, 10, 12].find((digits) => distinct(digits) >= distinct(12));
  return (value) => number(value, digits);
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value);
export const count = (many, noun) => `${number(many)} ${noun}${many === 1 ? "" : "s"}`;
export const shorten = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
export const mean = (values) => (values.length ? values.reduce((sum, value) => sum + value) / values.length : null);

export function duration(from, to) {
  const seconds = Math.max(0, (to ? new Date(to) : Date.now()) - new Date(from)) / 1000;
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${(seconds / size).toFixed(seconds < 10 && to ? 1 : 0)} ${unit}`;
}
