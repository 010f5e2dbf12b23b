// The first page: is it learning, and what is it waiting for?

import { get } from "./api.js";
import { chart, color, points } from "./chart.js";
import { badge, card, count, duration, empty, faint, h, heading, href, number, slot, table } from "./dom.js";

const MOST_DOMAINS = 6;
const MOST_SLOTS = 256;
const CURVE_SECONDS = 15;

export const HEALTH = {
  lag_mean: ["Lag", "steps since sampling"],
  logprob_diff: ["Logprob gap", "engine to trainer"],
  entropy: ["Entropy", "nats a token"],
  tree_ratio: ["Tree savings", "× fewer tokens"],
};

export async function runPage(_, page) {
  const [head, notices, reward, queue, health, engines, versions] = Array.from({ length: 7 }, () => slot());
  let step, curvesAt, curves, findings;

  async function refresh() {
    const live = await get("live");
    if (live.step !== step || Date.now() - curvesAt > CURVE_SECONDS * 1000) {
      [curves, findings] = await Promise.all([get("curves"), get("findings")]);
      [step, curvesAt] = [live.step, Date.now()];
    }
    const reports = live.processes.flatMap((process) => process.engines ?? []);
    head.show(summary, { ...live, processes: null }, curves.evaluations);
    notices.show(noticeCards, findings, live.warnings);
    reward.show(rewardCard, curves);
    queue.show(windowCard, live.head, live.window, live.groups, live.waiting_for);
    health.show(healthCards, curves.steps);
    engines.show(enginesCard, reports);
    versions.show(versionsCard, live.versions, Math.floor(Date.now() / 10000));
  }

  await refresh();
  page.every(2, refresh);
  const pair = (kind, ...slots) => h("div", { class: kind }, slots.map((one) => one.element));
  return [head.element, notices.element, pair("split", reward, queue), health.element, pair("tiles", engines, versions)];
}

/** The latest finished evaluation's score, and how far a later one has come. */
export function latestEvaluation(evaluations) {
  const [finished, last] = [evaluations.findLast((one) => one.finished), evaluations.at(-1)];
  const note = (...words) => h("small", { class: "faint" }, words);
  return [
    number(finished?.reward, 4),
    finished && note(`version ${finished.version}`),
    last && !last.finished && note(`version ${last.version}: ${howFar(last)} so far`),
  ];
}

function howFar({ episodes, open, tasks, planned_tasks }) {
  return tasks < planned_tasks ? `${tasks} of ${count(planned_tasks, "task")} begun` : `${episodes} of ${count(episodes + open, "episode")} scored`;
}

function startedFrom({ init_from, copied, source_experiment, source_version, source_path }) {
  if (!copied) return `to start from ${init_from}`;
  return `started from ${source_experiment ? `${source_experiment}@${source_version}` : source_path}`;
}

function summary(live, evaluations) {
  return heading(live.experiment, live.lineage ? `${live.model}, ${startedFrom(live.lineage)}` : live.model, {
    Step: number(live.step),
    "Live version": number(live.version),
    Reward: number(live.metrics?.reward_mean, 4),
    Evaluation: latestEvaluation(evaluations),
  });
}

function noticeCards(findings, warnings) {
  const notice = (...lines) => h("div", { class: "card notice" }, lines.map((line) => h("p", {}, line)));
  return [
    findings.map(({ name, evidence, advice }) => notice([badge(name, "fork"), withCode(` ${evidence}.`)], faint(withCode(advice)))),
    warnings.map((warning) => notice(withCode(warning))),
  ];
}

function rewardCard({ steps, evaluations }) {
  if (!steps.length && !evaluations.length) {
    const address = h("code", {}, new URL("v1", location.href).href);
    return card("Reward", empty("No steps yet. Point an agent at ", address, " and score its episodes."));
  }
  const seen = new Map();
  for (const step of steps) {
    for (const domain of Object.keys(step.reward_by_domain ?? {})) seen.set(domain, (seen.get(domain) ?? 0) + 1);
  }
  const commonest = [...seen.keys()].sort((a, b) => seen.get(b) - seen.get(a)).slice(0, MOST_DOMAINS).sort();
  const byDomain = (seen.size > 1 ? commonest : []).map((domain, at) => ({
    name: domain,
    color: color(at + 1),
    thin: true,
    points: points(steps, (step) => step.reward_by_domain?.[domain]),
    target: ({ step }) => href("episodes", { step, domain, sort: "worst" }),
  }));
  const evaluated = (name, color, finished) => ({
    name,
    color,
    marks: true,
    points: points(evaluations.filter((one) => one.finished === finished), (evaluation) => evaluation.reward),
    target: ({ version }) => href("episodes", { version, sort: "worst" }),
  });
  const series = [
    ...byDomain,
    {
      name: "training",
      color: color(0),
      points: points(steps, (step) => step.reward_mean),
      target: ({ step }) => href("episodes", { step, sort: "worst" }),
    },
    evaluated("evaluation", "var(--text)", true),
    evaluated("unfinished evaluation", "color-mix(in srgb, var(--faint) 45%, transparent)", false),
  ];
  return card(["Reward ", hint("click a step for its episodes")], chart("Reward", series, { height: 250 }));
}

/** The gateway's sentences put commands between backticks. */
const withCode = (text) => text.split(/`(forgeway [^`]*)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));

const hint = (text) => h("span", { class: "faint", style: { "font-weight": 400, "font-size": ".85rem" } }, text);

function healthCards(steps) {
  const cards = Object.entries(HEALTH).map(([metric, [name, meaning]], at) => {
    const series = { name, color: color(at + 1), points: points(steps, (step) => step[metric]) };
    return card([`${name} `, hint(meaning)], chart(name, [series], { fromZero: true }));
  });
  return h("div", { class: "tiles" }, cards);
}

function windowCard(head, { capacity, width, claimed }, groups, waitingFor) {
  const byPosition = new Map(groups.map((group) => [group.position, group]));
  const slots = Array.from({ length: Math.min(capacity, MOST_SLOTS) }, (_, at) =>
    h("span", { class: at < width ? "slot takeable" : "slot" }, cell(byPosition.get(head + at))),
  );
  const states = { open: "running", finished: "finished", claimed: "taken", dropped: "dropped" };
  const figures = { Head: head, W: width, N: capacity, "In the batch": claimed };
  return card(
    "Window",
    h("dl", { class: "figures" }, Object.entries(figures).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, number(value))))),
    h("div", { class: "window" }, slots),
    h(
      "div",
      { class: "row legend" },
      Object.entries(states).map(([state, name]) => h("span", {}, h("span", { class: `cell ${state}` }), name)),
      h("span", {}, h("span", { style: { color: "var(--accent)" } }, "▬ "), "the trainer may take these"),
      capacity > MOST_SLOTS && h("span", {}, `the first ${MOST_SLOTS} are shown`),
    ),
    h("p", { style: { "margin-top": ".8rem" } }, h("b", {}, "Waiting for "), withCode(waitingFor)),
  );
}

function cell(group) {
  if (!group) return h("span", { class: "cell" });
  const state = group.state === "open" ? `${group.open} of ${count(group.size, "episode")} running` : group.drop_reason ?? group.state;
  return h("a", {
    class: `cell ${group.state}`,
    href: href("group", { id: group.id }),
    title: `${group.position}: ${group.task} (${state})`,
    style: { "--done": `${100 * (1 - group.open / group.size)}%` },
  });
}

function enginesCard(reports) {
  // Each gateway reports every engine, with its own calls to it.
  const engines = new Map();
  for (const one of reports) engines.set(one.url, { ...one, calls: one.calls + (engines.get(one.url)?.calls ?? 0) });
  const rows = [...engines.values()].map((engine) => [
    [h("span", { class: "id" }, engine.url), engine.role === "prefill" && faint(" prefill")],
    badge(engine.state),
    engine.versions.join(", "),
    number(engine.calls),
  ]);
  return card("Engines", rows.length ? table(["Engine", "State", "Versions", "Calls"], rows) : empty("None is listed."));
}

function versionsCard(versions) {
  const rows = versions.map((one) => [
    number(one.version),
    number(one.step),
    [badge(one.state), one.problem && faint(` ${one.problem}`)],
    `${duration(one.created_at)} ago`,
  ]);
  return card("Versions", table(["Version", "Step", "State", "Made"], rows));
}
