// The list of episodes. Its filters live in the address, so that a link shows the same list.

import { get } from "./api.js";
import { apart, badge, count, duration, empty, faint, h, href, link, number, slot, table } from "./dom.js";
import { lastEpisode } from "./episode.js";

const CHOICES = {
  sort: { "": "newest first", oldest: "oldest first", worst: "worst first", best: "best first" },
  state: { "": "any", open: "open", scored: "scored", failed: "failed", expired: "expired" },
  split: { "": "any", train: "train", eval: "eval" },
  forked: { "": "any", true: "with a fork" },
};
const FIELDS = {
  sort: "Order",
  state: "State",
  split: "Split",
  forked: "Branches",
  domain: "Domain",
  task: "Task",
  step: "Step",
  version: "Evaluated version",
};

export async function episodesPage(parameters, page) {
  const search = Object.fromEntries(parameters);
  const list = slot();
  async function refresh() {
    // Ages are drawn again once a minute, even if nothing else has changed.
    list.show(results, await get("episodes", search), search, Math.floor(Date.now() / 60000));
  }
  await refresh();
  page.every(10, refresh);
  return [h("h1", {}, "Episodes"), filters(search), list.element];
}

function results({ episodes, more }, search) {
  const names = ["Task", "Reward", "State", "Calls", "Domain", "Step", "Took", "Started", ""];
  const none = empty(Object.keys(search).length ? "No episode matches." : "No episodes yet.");
  const format = apart(episodes.map((episode) => episode.reward));
  const rows = episodes.map((episode) => row(episode, format));
  return [
    h("section", { class: "card" }, episodes.length ? table(names, rows, { class: "list" }) : none),
    more && link("episodes", { ...search, after: episodes.at(-1).id }, "Next page"),
  ];
}

function filters(search) {
  function onsubmit(event) {
    event.preventDefault();
    location.hash = href("episodes", Object.fromEntries(new FormData(form)));
  }
  function field(name) {
    if (name in CHOICES) {
      const options = Object.entries(CHOICES[name]).map(([value, text]) => h("option", { value, selected: value === search[name] }, text));
      return h("select", { name, onchange: onsubmit }, options);
    }
    return h("input", { name, value: search[name], ...(["step", "version"].includes(name) && { type: "number", min: 0 }) });
  }
  const labels = Object.entries(FIELDS).map(([name, text]) => h("label", {}, text, field(name)));
  const form = h("form", { class: "card filters", onsubmit }, labels, h("button", {}, "Filter"));
  return form;
}

function row(episode, format) {
  return [
    h("a", { href: href("episode", { id: episode.id }), class: episode.id === lastEpisode() && "origin" }, episode.task),
    format(episode.reward),
    [badge(episode.state), episode.split === "eval" && [" ", badge(episode.dry_run ? "dry run" : "eval")], episode.error && faint(` ${episode.error}`)],
    [number(episode.num_calls), episode.forks > 0 && [" ", badge(count(episode.forks, "fork"), "fork")]],
    episode.domain,
    number(episode.step),
    episode.finished_at && duration(episode.started_at, episode.finished_at),
    `${duration(episode.started_at)} ago`,
    episode.group_id && link("group", { id: episode.group_id, episode: episode.id }, "group"),
  ];
}
