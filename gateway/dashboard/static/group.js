// A group's episodes side by side, the best first. What they all begin with is shown once.

import { get } from "./api.js";
import { badge, count, faint, h, heading, link, mean, number, shorten, signed } from "./dom.js";
import { difference, message, newMessages } from "./messages.js";

const AT_ONCE = 16;

export async function groupPage(parameters) {
  const group = await get("group", { id: parameters.get("id") });
  const from = Math.max(0, Number(parameters.get("from")) || 0);
  const episodes = await Promise.all(group.episodes.slice(from, from + AT_ONCE).map(({ id }) => get("episode", { id })));
  const shared = sharedOpening(episodes);
  const rewards = group.episodes.map((episode) => episode.reward).filter((reward) => reward != null);
  const about = [
    badge(group.drop_reason ? `dropped: ${group.drop_reason}` : group.state, group.state),
    h("span", { class: "id" }, group.id),
    h("span", {}, `${group.domain}, ${group.split}`),
    group.step && link("episodes", { step: group.step }, `step ${group.step}`),
    link("episodes", { task: group.task }, "Every attempt at this task"),
  ];
  const opening = h("summary", {}, `All begin with the same ${count(shared.length, "message")}`);
  return [
    heading(shorten(group.task, 200), about, { "Mean reward": number(mean(rewards)), Episodes: number(group.episodes.length) }),
    shared.length > 0 &&
      h("details", { class: "card", open: JSON.stringify(shared).length < 500 }, opening, h("div", { class: "stack" }, shared.map((one) => message(one)))),
    h("div", { class: "siblings" }, episodes.map((episode) => sibling(episode, shared.length))),
    from + AT_ONCE < group.episodes.length && link("group", { id: group.id, from: from + AT_ONCE }, "Next episodes"),
  ];
}

function sharedOpening(episodes) {
  const [first = [], ...others] = episodes.filter(({ calls }) => calls.length).map(({ calls }) => calls[0].new_messages);
  const end = first.findIndex((one, at) => others.some((other) => JSON.stringify(other[at]) !== JSON.stringify(one)));
  return end < 0 ? first : first.slice(0, end);
}

function sibling(episode, shared) {
  const advantage = mean(episode.calls.map((call) => call.advantage).filter((value) => value != null));
  const title = episode.reward == null ? badge(episode.state) : h("b", {}, `Reward ${number(episode.reward)}`);
  return h(
    "section",
    { class: "card stack", style: { gap: ".45rem" } },
    h("div", { class: "row" }, title, advantage != null && faint(`advantage ${signed(advantage)}`), link("episode", { id: episode.id }, "Open")),
    episode.error && h("p", {}, episode.error),
    episode.calls.map((call, at) => [
      call.fork_reason && difference(call),
      newMessages(call).slice(at ? 0 : shared).map((one) => message(one)),
      message(call.reply, true),
    ]),
  );
}
