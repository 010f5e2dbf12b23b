// Experiments of one database side by side, with the settings in which they differ.

import { get } from "./api.js";
import { chart, color, points } from "./chart.js";
import { card, faint, h, number, table } from "./dom.js";
import { HEALTH } from "./run.js";

const MOST = 8;

export async function comparePage(parameters) {
  const { own, all } = await get("experiments");
  const usual = [own, ...all.filter((name) => name !== own).slice(0, 1)];
  const names = (parameters.has("with") ? parameters.getAll("with") : usual).slice(0, MOST);
  const runs = await Promise.all(names.map(async (name, at) => ({ name, color: color(at), ...(await get("curves", { experiment: name })) })));
  const lines = (metric) => runs.map((run) => ({ ...run, points: points(run.steps, (step) => step[metric]) }));
  const evaluations = runs.map((run) => ({
    name: `${run.name}, evaluation`,
    color: run.color,
    marks: true,
    points: points(run.evaluations, (evaluation) => evaluation.reward),
  }));
  const health = Object.entries(HEALTH).map(([metric, [name]]) => card(name, chart(name, lines(metric), { fromZero: true })));
  return [
    h("h1", {}, "Compare experiments"),
    chooser(all, names),
    card("Reward", chart("Reward", [...lines("reward_mean"), ...evaluations], { height: 250 })),
    h("div", { class: "tiles" }, health),
    card("Results, and the settings that differ", table(["", ...names], [...results(runs), ...differences(runs)])),
  ];
}

function chooser(all, names) {
  const boxes = all.map((name) => {
    const checked = names.includes(name);
    const disabled = checked ? names.length === 1 : names.length === MOST;
    return h("label", {}, h("input", { type: "checkbox", name: "with", value: name, checked, disabled }), ` ${name}`);
  });
  function onchange({ target }) {
    const chosen = target.checked ? [...names, target.value] : names.filter((name) => name !== target.value);
    location.hash = `#/compare?${new URLSearchParams(chosen.map((name) => ["with", name]))}`;
  }
  const alone = all.length === 1 && faint("Other experiments in this database will appear here.");
  return h("div", { class: "card row scroll", onchange, style: { "max-height": "8rem" } }, boxes, alone);
}

function results(runs) {
  return [
    ["Steps", ...runs.map((run) => number(run.steps.at(-1)?.step ?? 0))],
    ["Latest reward", ...runs.map((run) => number(run.steps.at(-1)?.reward_mean))],
    ["Latest evaluation", ...runs.map((run) => number(run.evaluations.at(-1)?.reward))],
  ];
}

function differences(runs) {
  const flat = (table, prefix = "") =>
    Object.entries(table).flatMap(([key, value]) =>
      value?.constructor === Object ? flat(value, `${prefix}${key}.`) : [[prefix + key, JSON.stringify(value)]],
    );
  const configs = runs.map((run) => new Map(flat({ ...run.config, configured: {} })));
  const keys = [...new Set(configs.flatMap((config) => [...config.keys()]))].sort();
  return keys
    .filter((key) => new Set(configs.filter((config) => config.size).map((config) => config.get(key))).size > 1)
    .map((key) => [h("code", {}, key), ...configs.map((config) => config.get(key) ?? "–")]);
}
