// The list of episodes. Its filters live in the address, so that a link shows the same list.

import { get } from "./api.js";
import { badge, count, duration, empty, faint, h, href, link, number, table } from "./dom.js";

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

export async function episodesPage(parameters) {
  const search = Object.fromEntries(parameters);
  const { episodes, more } = await get("episodes", search);
  const names = ["Task", "Reward", "State", "Calls", "Domain", "Step", "Took", "Started", ""];
  const none = empty(parameters.size ? "No episode matches." : "No episodes yet.");
  return [
    h("h1", {}, "Episodes"),
    filters(search),
    h("section", { class: "card" }, episodes.length ? table(names, episodes.map(row), { class: "list" }) : none),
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

function row(episode) {
  return [
    link("episode", { id: episode.id }, episode.task),
    number(episode.reward),
    [badge(episode.state), episode.split === "eval" && [" ", badge("eval")], episode.error && faint(` ${episode.error}`)],
    [number(episode.num_calls), episode.forks > 0 && [" ", badge(count(episode.forks, "fork"), "fork")]],
    episode.domain,
    number(episode.step),
    episode.finished_at && duration(episode.started_at, episode.finished_at),
    `${duration(episode.started_at)} ago`,
    episode.group_id && link("group", { id: episode.group_id }, "group"),
  ];
}
