// Experiments of one database side by side, with the settings in which they differ.

import { get } from "./api.js";
import { chart, color, points } from "./chart.js";
import { card, faint, h, number, slot, table } from "./dom.js";
import { HEALTH, latestEvaluation } from "./run.js";

const MOST = 8;

export async function comparePage(parameters, page) {
  const { own, all } = await get("experiments");
  const usual = [own, ...all.filter((name) => name !== own).slice(0, 1)];
  const names = (parameters.has("with") ? parameters.getAll("with") : usual).slice(0, MOST);
  const body = slot();
  async function read(name, at) {
    const [curves, settings] = await Promise.all(["curves", "settings"].map((route) => get(route, { experiment: name })));
    return { name, color: color(at), settings, ...curves };
  }
  const refresh = async () => body.show(comparison, await Promise.all(names.map(read)));
  await refresh();
  page.every(15, refresh);
  return [h("h1", {}, "Compare experiments"), chooser(all, names), body.element];
}

function comparison(runs) {
  const lines = (metric) => runs.map((run) => ({ ...run, points: points(run.steps, (step) => step[metric]) }));
  const evaluations = runs.map((run) => ({
    name: `${run.name}, evaluation`,
    color: run.color,
    marks: true,
    points: points(run.evaluations.filter((one) => one.finished), (evaluation) => evaluation.reward),
  }));
  const health = Object.entries(HEALTH).map(([metric, [name]]) => card(name, chart(name, lines(metric), { fromZero: true })));
  return [
    card("Reward", chart("Reward", [...lines("reward_mean"), ...evaluations], { height: 250 })),
    h("div", { class: "tiles" }, health),
    card("Results, and the settings that differ or have changed", table(["", ...runs.map((run) => run.name)], [...results(runs), ...differences(runs)])),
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
    ["Latest reward", ...runs.map((run) => number(run.steps.at(-1)?.reward_mean, 4))],
    ["Latest evaluation", ...runs.map((run) => latestEvaluation(run.evaluations))],
  ];
}

/** A run's `settings` give, for each name, the values that it has had as [first step, value]. */
function differences(runs) {
  const trained = runs.filter((run) => run.steps.length);
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))].sort();
  const values = (name) => trained.flatMap((run) => (run.settings[name] ?? [[]]).map(([, value]) => JSON.stringify(value)));
  const cell = (history) => history.map(([step, value]) => h("div", {}, JSON.stringify(value), history.length > 1 && faint(` from step ${step}`)));
  return names
    .filter((name) => new Set(values(name)).size > 1)
    .map((name) => [h("code", {}, name), ...runs.map(({ settings }) => (settings[name] ? cell(settings[name]) : "–"))]);
}
