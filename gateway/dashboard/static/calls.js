// An episode's calls: a list that draws only a stretch of them, and what each adds to the conversation.

import { badge, count, faint, h, put } from "./dom.js";
import { message } from "./messages.js";

const FORKS = {
  new_context: "a conversation of its own begins",
  history_edited: "the agent changed or dropped an earlier message",
  reply_edited: "the agent sent the last reply back changed",
  reply_dropped: "the agent left the last reply out",
  tools_changed: "the agent offered other tools",
  template: "the chat template rendered the history anew",
  calls_withheld: "the last reply had more tool calls than the agent allowed",
};

/** Draws `atOnce` calls, and more as the reader nears the end. `reveal(at)` returns a call's element, drawn if need be. */
export function callList(length, atOnce, draw) {
  const drawn = h("div", { class: "stack" });
  const earlier = h("button", { onclick: () => extendBack() });
  const later = h("button", { onclick: () => extend() });
  let [first, end] = [0, 0];
  const stretch = (from, to) => Array.from({ length: to - from }, (_, at) => draw(from + at));

  function label() {
    put(earlier, count(first, "earlier call")).hidden = first === 0;
    put(later, count(length - end, "later call")).hidden = end === length;
  }

  function extend() {
    const from = end;
    end = Math.min(length, end + atOnce);
    drawn.append(...stretch(from, end));
    label();
  }

  function extendBack() {
    const [to, kept] = [first, drawn.firstChild];
    first = Math.max(0, first - atOnce);
    drawn.prepend(...stretch(first, to));
    label();
    kept.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function reveal(at) {
    if (at < first || at >= end) {
      first = end = Math.max(0, at - 2);
      put(drawn);
      extend();
    }
    return drawn.children[at - first];
  }

  new IntersectionObserver((entries) => entries.at(-1).isIntersecting && extend(), { rootMargin: "800px" }).observe(later);
  extend();
  return { element: h("div", { class: "stack calls" }, earlier, drawn, later), reveal };
}

/** The fork, if the call is one, and its messages but for the first `skipped`. */
export function conversation(call, skipped = 0) {
  const note = call.fork_reason ? difference(call) : call.removed > 0 && tally(call);
  return [note, call.messages.slice(skipped).map((one) => message(call, one))];
}

function tally({ fork_reason, repeated, removed }) {
  return h(
    "p",
    { class: "faint" },
    repeated > 0 && `Sent again unchanged, and not shown: ${count(repeated, "message")}.`,
    removed > 0 && fork_reason !== "new_context" && ` Changed or dropped: ${count(removed, "message")}.`,
  );
}

function difference(call) {
  const { fork_reason, fork_detail } = call;
  const { same = "", was = "", now = "", message, token } = fork_detail ?? {};
  const where = message != null ? ` (message ${message + 1})` : token != null ? ` (token ${token + 1})` : "";
  // A difference is often one of white space alone.
  const visible = (text) => text.replaceAll("\n", "↵").replace(/[\x00-\x1f]/g, (c) => String.fromCharCode(0x2400 + c.charCodeAt(0))).replace(/^ +| +$/g, (run) => "·".repeat(run.length));
  const line = (name, tag, text) => h("pre", {}, faint(name), visible(same), h(tag, {}, visible(text) || "(nothing)"));
  return h(
    "div",
    { class: "difference" },
    h("p", {}, badge(fork_reason, "fork"), ` The prefix broke here: ${FORKS[fork_reason] ?? "the prompt changed"}${where}.`),
    fork_detail && [line("was  ", "del", was), line("now  ", "ins", now)],
    tally(call),
  );
}
