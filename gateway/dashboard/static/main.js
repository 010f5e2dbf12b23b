// Each page is an async function of its parameters that returns its elements.

import { NotLoggedIn, logIn } from "./api.js";
import { comparePage } from "./compare.js";
import { card, h, link, put } from "./dom.js";
import { episodePage } from "./episode.js";
import { episodesPage } from "./episodes.js";
import { groupPage } from "./group.js";
import { runPage } from "./run.js";

const PAGES = new Map([
  ["", runPage],
  ["episodes", episodesPage],
  ["episode", episodePage],
  ["group", groupPage],
  ["compare", comparePage],
]);
const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
let visit = null;

async function show() {
  const own = (visit = {});
  const shown = [];
  const page = {
    afterShown: (action) => shown.push(action),
    /** Repeats `refresh` until the page is left, keeping what is on screen while it fails. */
    async every(seconds, refresh) {
      for (;;) {
        await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
        if (visit !== own) return;
        if (document.hidden) continue;
        const error = await refresh().then(() => null, (error) => error);
        if (error instanceof NotLoggedIn) return show();
        trouble.hidden = !error || visit !== own;
        trouble.textContent = error ? `${error.message} What you see may be old; trying again.` : "";
      }
    },
  };
  main.setAttribute("aria-busy", "true");
  const content = await build(page).catch(explain);
  if (visit !== own) return;
  trouble.hidden = true;
  put(main, h("div", { class: "stack" }, content));
  document.title = `${main.querySelector("h1, h2").textContent} · Forgeway`;
  scrollTo(0, 0);
  shown.forEach((action) => action());
  main.setAttribute("aria-busy", "false");
}

async function build(page) {
  if (location.hash.startsWith("#key=")) {
    const key = location.hash.slice("#key=".length);
    history.replaceState(null, "", "#/");
    await logIn(key);
  }
  const [name, search] = location.hash.slice(2).split("?");
  for (const tab of document.querySelectorAll("nav a")) {
    if (tab.hash === `#/${name}`) tab.setAttribute("aria-current", "page");
    else tab.removeAttribute("aria-current");
  }
  if (!PAGES.has(name)) throw new Error("There is no such page.");
  return PAGES.get(name)(new URLSearchParams(search), page);
}

function explain(error) {
  if (!(error instanceof NotLoggedIn)) {
    return card("This page cannot be shown", h("p", {}, error.message), link("", {}, "Back to the run"));
  }
  const key = h("input", { type: "password", required: "", autocomplete: "off" });
  const answer = h("p", { role: "status" });
  async function onsubmit(event) {
    event.preventDefault();
    await logIn(key.value.trim()).then(show, (error) => put(answer, error.message || "That is not the admin key."));
  }
  const form = h("form", { class: "filters", onsubmit }, h("label", {}, "Admin key", key), h("button", {}, "Log in"));
  const hint = ["Open the link that ", h("code", {}, "forgeway up"), " prints, or give the admin key. "];
  const where = ["A generated one is in ", h("code", {}, ".forgeway/admin_key"), "."];
  return h("div", { class: "login" }, card("Log in", h("p", {}, hint, where), form, answer));
}

addEventListener("hashchange", show);
show();
