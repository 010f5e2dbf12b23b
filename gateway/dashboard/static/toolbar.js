// The bar that stays above an episode or a group: a search through whole messages, and a way to any call.

import { get } from "./api.js";
import { count, faint, h, href, onPlainClick, put } from "./dom.js";

const MAX_SEARCH_CHARACTERS = 500;

/**
 * `id` is the episode's or the group's. `goTo(at)` shows a call. A hit is a link to its message, unless `open(hit, text)`
 * is given to show it on this page. `whose(hit)` names its episode.
 */
export function toolbar({ id, calls, parameters, goTo, open, whose = () => null }) {
  const wanted = h("input", { type: "search", value: parameters.get("find"), maxlength: MAX_SEARCH_CHARACTERS, placeholder: "Search", "aria-label": "Search" });
  const callNumber = h("input", { type: "number", min: 1, max: calls, required: "", placeholder: `Call 1–${calls}`, "aria-label": "Go to call" });
  const results = h("div", { class: "results", role: "status" });
  let latest;

  async function search(isLinked) {
    const own = (latest = {});
    const text = wanted.value;
    if (!isLinked) remember(text);
    if (!text) return put(results);
    put(results, faint("Searching…"));
    const { hits, more, error } = await get("search", { id, text }).catch((error) => ({ error }));
    if (latest !== own) return;
    if (error || !hits.length) return put(results, faint(error?.message ?? "No message has this text."));
    const list = hitList(hits, more, text, open, whose);
    put(results, list.element);
    if (!open) return;
    const linked = hits.findIndex((hit) => hit.call === parameters.get("id") && String(hit.place) === parameters.get("place"));
    if (isLinked && linked >= 0) list.select(linked);
    else if (!isLinked && hits.length === 1) list.choose(0);
  }

  const form = (action, ...children) => h("form", { onsubmit: (event) => (event.preventDefault(), action()) }, children);
  if (wanted.value) search(true);
  return h(
    "div",
    { class: "toolbar" },
    form(() => search(false), wanted, h("button", {}, "Find")),
    form(() => goTo(callNumber.valueAsNumber - 1), callNumber, h("button", {}, "Go")),
    results,
  );
}

/** Puts the search into the address, so that Back and a shared link return to it. */
function remember(text) {
  const [page, search] = location.hash.slice(2).split("?");
  history.replaceState(null, "", href(page, { ...Object.fromEntries(new URLSearchParams(search)), find: text, place: null }));
}

function hitList(hits, more, text, open, whose) {
  const total = more ? `the first ${count(hits.length, "message")}` : count(hits.length, "message");
  const summary = h("summary", {}, `Found in ${total}`);
  const details = h("details", { open: "" }, summary, h("div", { class: "hits" }, hits.map(row)));
  let chosen = -1;

  function select(at) {
    chosen = at;
    details.open = false;
    put(summary, `Hit ${at + 1} of ${hits.length}${more ? "+" : ""}`);
  }

  function choose(at) {
    select(at);
    open(hits[at], text);
  }

  function row(hit, at) {
    const onclick = open ? onPlainClick(() => choose(at)) : null;
    const where = [whose(hit), `Call ${hit.number}`, hit.answers ?? hit.role, hit.matches > 1 && `${hit.matches} times`];
    const address = href("episode", { id: hit.call, find: text, place: hit.place });
    return h("a", { href: address, onclick }, faint(where.filter(Boolean).join(" · ")), h("code", {}, hit.before, h("mark", {}, hit.match), hit.after));
  }

  const steps = open && hits.length > 1 && [
    h("button", { onclick: () => choose(chosen > 0 ? chosen - 1 : hits.length - 1) }, "Previous"),
    h("button", { onclick: () => choose((chosen + 1) % hits.length) }, "Next"),
  ];
  return { element: [details, steps], select, choose };
}
