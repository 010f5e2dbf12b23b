// A group's episodes side by side, the best first. What they all begin with is shown once.

import { get } from "./api.js";
import { callList, conversation } from "./calls.js";
import { apart, badge, count, faint, h, heading, link, mean, number, shorten, signed } from "./dom.js";
import { lastEpisode, totalReward } from "./episode.js";
import { message } from "./messages.js";
import { toolbar } from "./toolbar.js";

const AT_ONCE = 16;
const CALLS_AT_ONCE = 10;

export async function groupPage(parameters, page) {
  const id = parameters.get("id");
  await page.watch(id);
  const group = await get("group", { id });
  const places = new Map(group.episodes.map((episode, at) => [episode.id, at]));
  const origin = parameters.get("episode") ?? lastEpisode();
  const from = parameters.has("from") ? Math.max(0, Number(parameters.get("from")) || 0) : AT_ONCE * Math.floor((places.get(origin) ?? 0) / AT_ONCE);
  const episodes = await Promise.all(group.episodes.slice(from, from + AT_ONCE).map(({ id }) => get("episode", { id })));
  episodes.sort((a, b) => (a.reward == null) - (b.reward == null) || totalReward(b) - totalReward(a));
  episodes.forEach((episode, at) => places.set(episode.id, from + at));

  const shared = sharedOpening(episodes);
  const rewards = group.episodes.map((episode) => episode.reward).filter((reward) => reward != null);
  const format = apart([...rewards, ...episodes.map(totalReward)]);
  const name = (id) => `Episode ${places.get(id) + 1}`;
  const columns = episodes.map((episode) => column(episode, { name: name(episode.id), isOrigin: episode.id === origin, skipped: shared.length, format }));
  const siblings = h("div", { class: "siblings" }, columns.map((one) => one.element));
  page.afterShown(() => {
    const marked = siblings.querySelector(".origin");
    if (marked) siblings.scrollLeft = marked.offsetLeft - (siblings.clientWidth - marked.offsetWidth) / 2;
  });

  const about = [
    badge(group.metadata.dry_run ? "dry run" : group.drop_reason ? `dropped: ${group.drop_reason}` : group.state, group.state),
    h("span", { class: "id" }, group.id),
    h("span", {}, `${group.domain}, ${group.split}`),
    group.step && link("episodes", { step: group.step }, `step ${group.step}`),
    link("episodes", { task: group.task }, "Every attempt at this task"),
  ];
  const longest = Math.max(0, ...episodes.map((episode) => episode.calls.length));
  function goTo(at) {
    columns.forEach((one) => one.goTo(at));
    siblings.scrollIntoView();
  }
  const opening = h("summary", {}, `All begin with the same ${count(shared.length, "message")}`);
  const isShort = shared.every(([, one]) => !one.hidden) && shared.length < 4;
  return [
    heading(shorten(group.task, 200), about, { "Mean reward": number(mean(rewards), 4), Episodes: number(group.episodes.length) }),
    longest > 0 && toolbar({ id, calls: longest, parameters, goTo, whose: (hit) => name(hit.episode) }),
    shared.length > 0 && h("details", { class: "card", open: isShort }, opening, h("div", { class: "stack tight" }, shared.map((one) => message(...one)))),
    episodes.some(hasSeveralAdvantages) &&
      h("p", { class: "legend" }, "A call's advantage counts only the rewards from that call on, so the first call's is the one that ranks whole episodes."),
    siblings,
    h(
      "div",
      { class: "row" },
      from > 0 && link("group", { id, from: Math.max(0, from - AT_ONCE) }, "Previous episodes"),
      from + AT_ONCE < group.episodes.length && link("group", { id, from: from + AT_ONCE }, "Next episodes"),
    ),
  ];
}

/** The messages with which every episode begins, each with a call that has it. */
function sharedOpening(episodes) {
  const [first, ...others] = episodes.filter(({ calls }) => calls.length).map(({ calls }) => calls[0]);
  const sent = first?.messages.slice(0, -1) ?? [];
  const isShared = (one, at) => others.every(({ messages }) => at < messages.length - 1 && messages[at].digest === one.digest);
  const end = sent.findIndex((one, at) => !isShared(one, at));
  return sent.slice(0, end < 0 ? undefined : end).map((one) => [first, one]);
}

const advantages = (episode) => episode.calls.map((call) => call.advantage).filter((value) => value != null);
const hasSeveralAdvantages = (episode) => new Set(advantages(episode).map((value) => signed(value))).size > 1;

function column(episode, { name, isOrigin, skipped, format }) {
  const { calls, reward } = episode;
  const varies = hasSeveralAdvantages(episode);
  const [firstAdvantage] = advantages(episode);
  const list = callList(calls.length, CALLS_AT_ONCE, (at) => {
    const call = calls[at];
    const advantage = varies && call.advantage != null && faint(`advantage ${signed(call.advantage)}`);
    const title = h("div", { class: "row legend" }, link("episode", { id: call.id }, `Call ${at + 1}`), advantage);
    return h("div", { class: "stack tight" }, title, conversation(call, at ? 0 : skipped));
  });
  const title = [
    reward == null ? badge(episode.state) : h("b", {}, `Reward ${format(reward)}`),
    link("episode", { id: episode.id }, name),
    isOrigin && badge("you came from here", "accent"),
  ];
  const facts = [
    [count(episode.num_calls, "call"), reward != null && episode.parts.length > 1 && ` · ${format(totalReward(episode))} with all rewards`],
    firstAdvantage !== undefined && `Advantage ${signed(firstAdvantage)} on ${varies ? "the first call" : "every call"}`,
  ];
  const head = h("div", {}, h("div", { class: "row" }, title), facts.map((line) => h("p", { class: "legend" }, line)), episode.error && h("p", {}, shorten(episode.error, 300)));

  function goTo(at) {
    if (calls.length) list.element.scrollTop = list.reveal(Math.min(at, calls.length - 1)).offsetTop;
  }

  return { element: h("section", { class: isOrigin ? "card origin" : "card" }, head, list.element), goTo };
}
