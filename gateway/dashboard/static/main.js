// Each page is an async function of its parameters that returns its elements.

import { NotLoggedIn, get, logIn } from "./api.js";
import { comparePage } from "./compare.js";
import { card, h, link, put } from "./dom.js";
import { episodePage } from "./episode.js";
import { episodesPage } from "./episodes.js";
import { freshness, setFreshness } from "./freshness.js";
import { groupPage } from "./group.js";
import { runPage } from "./run.js";

const PAGES = new Map([
  ["", runPage],
  ["episodes", episodesPage],
  ["episode", episodePage],
  ["group", groupPage],
  ["compare", comparePage],
]);
const RETRY_SECONDS = 2;
const WATCH_SECONDS = 5;
const main = document.querySelector("main");
let visit = null;
let keyOfLink = null;

/** What a page may ask for while it is built. */
class Page {
  shown = [];
  polling = null;

  afterShown(action) {
    this.shown.push(action);
  }

  /** Repeats `refresh` until the page is left. It returns false if it has left newer data undrawn. */
  every(seconds, refresh) {
    this.polling = { seconds, refresh };
  }

  /** For a page that is read at length: it offers newer data, and does not move under the reader. */
  async watch(id) {
    const progress = async () => JSON.stringify(await get("progress", { id }));
    const first = await progress();
    this.every(WATCH_SECONDS, async () => (await progress()) === first);
  }
}

const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/** Shows the page of the address, tries again for as long as that fails, and then keeps it fresh. */
async function show({ keepPlace = false } = {}) {
  const own = (visit = {});
  main.setAttribute("aria-busy", "true");
  let explained;
  while (visit === own) {
    const page = new Page();
    const askedAt = Date.now();
    setFreshness({ askedAt, error: null, reload: null });
    const { content, error } = await build(page).then((content) => ({ content }), (error) => ({ error }));
    if (visit !== own) return;
    setFreshness({ askedAt: null, currentAt: error ? null : askedAt });
    if (!error) {
      draw(content, keepPlace);
      if (!keepPlace) page.shown.forEach((action) => action());
      return page.polling && poll(own, page.polling);
    }
    if (error instanceof NotLoggedIn) return draw(loginForm());
    if (error.message !== explained) draw(explain(error));
    explained = error.message;
    await pause(RETRY_SECONDS);
  }
}

async function poll(own, { seconds, refresh }) {
  for (;;) {
    await pause(freshness.error ? RETRY_SECONDS : seconds);
    if (visit !== own) return;
    if (document.hidden) continue;
    const askedAt = Date.now();
    setFreshness({ askedAt });
    const { current, error = null } = await refresh().then((current = true) => ({ current }), (error) => ({ error }));
    if (visit !== own) return;
    if (error instanceof NotLoggedIn) return show();
    setFreshness({ askedAt: null, error });
    if (!error) setFreshness(current ? { currentAt: askedAt } : { reload: () => show({ keepPlace: true }) });
  }
}

function draw(content, keepPlace = false) {
  const top = keepPlace ? scrollY : 0;
  put(main, h("div", { class: "stack" }, content));
  document.title = `${main.querySelector("h1, h2").textContent} · Forgeway`;
  scrollTo(0, top);
  main.setAttribute("aria-busy", "false");
}

async function build(page) {
  if (location.hash.startsWith("#key=")) {
    keyOfLink = location.hash.slice("#key=".length);
    history.replaceState(null, "", "#/");
  }
  if (keyOfLink !== null) {
    // The key is kept until the gateway has judged it, so a link that is opened during an outage still logs in.
    await logIn(keyOfLink).catch((error) => {
      if (error instanceof NotLoggedIn) keyOfLink = null;
      throw error;
    });
    keyOfLink = null;
  }
  const [name, search] = location.hash.slice(2).split("?");
  for (const tab of document.querySelectorAll("nav a")) {
    if (tab.hash === `#/${name}`) tab.setAttribute("aria-current", "page");
    else tab.removeAttribute("aria-current");
  }
  if (!PAGES.has(name)) return card("There is no such page", link("", {}, "Back to the run"));
  return PAGES.get(name)(new URLSearchParams(search), page);
}

function explain(error) {
  const retrying = h("p", { class: "faint" }, "It is tried again every few seconds. ", link("", {}, "Back to the run"));
  return card("This page cannot be shown", h("p", {}, error.message), retrying);
}

function loginForm() {
  const key = h("input", { type: "password", required: "", autocomplete: "off" });
  const answer = h("p", { role: "status" });
  async function onsubmit(event) {
    event.preventDefault();
    await logIn(key.value.trim()).then(() => show(), (error) => put(answer, error.message || "That is not the admin key."));
  }
  const form = h("form", { class: "filters", onsubmit }, h("label", {}, "Admin key", key), h("button", {}, "Log in"));
  const hint = ["Open the link that ", h("code", {}, "forgeway up"), " prints, or give the admin key. "];
  const where = ["A generated one is in ", h("code", {}, ".forgeway/admin_key"), "."];
  return h("div", { class: "login" }, card("Log in", h("p", {}, hint, where), form, answer));
}

addEventListener("hashchange", () => show());
show();
