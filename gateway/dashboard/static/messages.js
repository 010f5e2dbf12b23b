// Messages, which open to their whole text on demand, and a reply's tokens.

import { get } from "./api.js";
import { badge, count, faint, h, mean, number, put } from "./dom.js";

const MOST_MARKS = 1000;
// A long text is laid out in blocks, each only when it comes into view. A block ends with a line if it can.
const BLOCK = /[^]{1,20000}[^\n]{0,20000}\n?/gu;
const BLOCKS_AT_ONCE = 3;

/** The element's `showWhole(text)` opens it, and marks where it has that text. */
export function message(call, { place, role, answers, rewritten, parts, hidden }) {
  const body = h("div", { class: "parts" });
  const toggle = h("button", { class: "plain" });
  const failure = h("span", { class: "bad" });
  const title = h("div", { class: "role" }, role, answers && h("code", {}, answers), rewritten && badge("changed", "fork"), failure, toggle);
  const element = h("div", { class: place === "reply" ? "message sampled" : "message", "data-place": place }, title, body);

  function fill(whole, content) {
    put(body, content).classList.toggle("whole", whole);
    put(toggle, whole ? "Show less" : "Show all").hidden = !hidden;
    toggle.onclick = whole ? showPreview : () => showWhole();
  }

  function showPreview() {
    const gap = () => h("button", { class: "gap", onclick: () => showWhole() }, `⋯ ${count(hidden, "more character")} in this message`);
    const pieces = ({ text, end }) => (end === undefined ? text : [text, gap(), end]);
    fill(false, parts.length ? parts.map((one) => part(one, pieces(one))) : faint("(empty)"));
  }

  async function showWhole(text = "") {
    try {
      const whole = hidden ? await get("message", { call: call.id, place }) : parts;
      fill(true, whole.map((one) => part(one, blocks(one.text, text))));
      put(failure);
    } catch (error) {
      put(failure, error.message);
    }
  }

  showPreview();
  return Object.assign(element, { showWhole });
}

function part({ kind, name }, content) {
  if (kind === "tool") return h("div", { class: "tool-call" }, "→ ", content);
  if (kind === "string" || kind === "json") return h("div", { class: "argument" }, name && h("code", { class: "faint" }, name), h("pre", { class: kind }, content));
  return h("pre", { class: kind }, content);
}

function blocks(text, wanted) {
  const matches = [];
  for (const match of wanted ? text.matchAll(new RegExp(wanted.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu")) : []) {
    if (matches.push([match.index, match.index + match[0].length]) === MOST_MARKS) break;
  }
  return [...text.matchAll(BLOCK)].map(({ 0: block, index: start }, at) => {
    const pieces = [];
    let done = 0;
    for (const [from, to] of matches.map((range) => range.map((offset) => Math.max(0, offset - start)))) {
      if (to === 0 || from >= block.length) continue;
      pieces.push(block.slice(done, from), h("mark", {}, block.slice(from, to)));
      done = to;
    }
    return h("span", { class: at < BLOCKS_AT_ONCE ? "block" : "block later" }, pieces, block.slice(done));
  });
}

/** A fold whose content is fetched when it is opened, and again at the next opening if that failed. */
function fetched(summary, load, open = false) {
  const body = h("div", {}, faint("Loading…"));
  const details = h("details", { open }, h("summary", {}, summary), body);
  let loaded = false;
  details.addEventListener("toggle", async () => {
    if (loaded || !details.open) return;
    try {
      put(body, await load());
      loaded = true;
    } catch (error) {
      put(body, error.message);
    }
  });
  return details;
}

export function offeredTools(call) {
  const draw = (tools) => h("div", { class: "parts whole" }, tools.map(({ text }) => h("pre", {}, text)));
  return fetched(count(call.offered_tools, "tool"), () => get("message", { call: call.id, place: "tools" }).then(draw));
}

export function tokens(call, open) {
  return fetched(`${count(call.sampled_tokens, "sampled token")}, with logprobs`, () => get("tokens", { call: call.id }).then(sampledTokens), open);
}

function sampledTokens({ completion_ids, logprobs, texts, sampling }) {
  const known = logprobs.filter(Number.isFinite);
  const overall = known.length
    ? `Mean logprob ${number(mean(known))} at temperature ${sampling.temperature}. The stronger the color, the less likely the token; point at one.`
    : "This call has no logprobs.";
  const readout = h("p", { class: "token-readout", hidden: "" });
  const spans = texts.map((text, at) => {
    const logprob = logprobs[at];
    const title = `${JSON.stringify(text)}, id ${completion_ids[at]}, logprob ${number(logprob)}`;
    const style = { "--surprise": `${60 * (1 - Math.exp(Math.min(logprob ?? 0, 0)))}%` };
    return h("span", { class: "token", title, style }, text.replaceAll("\n", "↵\n") || "▫");
  });
  let chosen;

  /** The readout sits just above the token, so it is on screen wherever the token is. */
  function onpointerover({ target }) {
    chosen?.classList.remove("chosen");
    readout.hidden = !target.title;
    if (readout.hidden) return;
    (chosen = target).classList.add("chosen");
    put(readout, target.title).style.left = 0;
    readout.style.left = `${Math.max(0, Math.min(target.offsetLeft, box.clientWidth - readout.offsetWidth - 1))}px`;
    readout.style.top = `${target.offsetTop - readout.offsetHeight - 4}px`;
  }

  // A finger leaves as soon as it is lifted, and its token should stay chosen.
  const onpointerleave = ({ pointerType }) => pointerType === "mouse" && onpointerover({ target: box });
  const box = h("div", { class: "token-box", onpointerover, onpointerleave }, h("pre", { class: "tokens" }, spans), readout);
  return [box, h("p", { class: "legend" }, overall)];
}
