// One episode: its branches, its reward, and each call in the order in which it was made.

import { get } from "./api.js";
import { callList, conversation } from "./calls.js";
import { badge, card, count, duration, empty, faint, h, heading, href, link, number, onPlainClick, shorten, signed, svg, table } from "./dom.js";
import { offeredTools, tokens } from "./messages.js";
import { toolbar } from "./toolbar.js";

const [ACROSS, DOWN, RADIUS] = [40, 38, 14];
const OPEN_TOKENS = 6;
const CALLS_AT_ONCE = 30;
const MOST_FORK_LINKS = 20;
const REWARD_DIGITS = 7;
const LAST_EPISODE = "forgeway-last-episode";

/** The episode that this tab showed last, which the list and its group mark. */
export const lastEpisode = () => sessionStorage.getItem(LAST_EPISODE);
export const totalReward = ({ parts }) => parts.reduce((sum, part) => sum + part.value * part.weight, 0);

export async function episodePage(parameters, page) {
  const id = parameters.get("id");
  await page.watch(id);
  const episode = await get("episode", { id });
  sessionStorage.setItem(LAST_EPISODE, episode.id);
  const { calls, group } = episode;
  const places = new Map(calls.map((call, at) => [call.id, at]));
  const list = callList(calls.length, CALLS_AT_ONCE, (at) => callCard(calls, at, places, goTo));

  /** Shows a call, or the first match of `find` in its message at `place`. */
  async function reveal(at, { find, place } = {}) {
    const card = list.reveal(at);
    card.focus({ preventScroll: true });
    card.scrollIntoView();
    const message = [...card.querySelectorAll(".message")].find((one) => one.dataset.place === String(place));
    if (!message) return;
    await message.showWhole(find ?? "");
    // The message scrolls inside its own box. The page then shows the call from its top, if the match still fits.
    const match = message.querySelector("mark") ?? message;
    match.scrollIntoView({ block: "center" });
    card.scrollIntoView();
    match.scrollIntoView({ block: "nearest" });
  }

  function goTo(at, match = {}) {
    history.pushState(null, "", href("episode", { id: calls[at].id, ...match }));
    reveal(at, match);
  }

  const linked = places.get(id) ?? Number(parameters.get("call")) - 1;
  if (calls[linked]) page.afterShown(() => reveal(linked, Object.fromEntries(parameters)));
  // A call that was made after the page was loaded is not on it, so its hit loads the page anew.
  const open = ({ call, place }, find) =>
    places.has(call) ? goTo(places.get(call), { find, place }) : location.assign(href("episode", { id: call, find, place }));

  const about = [
    badge(episode.state),
    group?.metadata.dry_run && badge("dry run"),
    h("span", { class: "id" }, episode.id),
    h("span", {}, `${episode.domain}, ${episode.split}`),
    group && link("group", { id: group.id, episode: episode.id }, "Its group"),
    group && h("span", {}, group.step ? `trained in step ${group.step}` : group.drop_reason && `dropped: ${group.drop_reason}`),
  ];
  const took = duration(episode.started_at, episode.finished_at);
  const cut = calls.length < episode.num_calls;
  return [
    heading(shorten(episode.task, 200), about, { Reward: number(episode.reward, REWARD_DIGITS), Calls: number(episode.num_calls), Took: took }),
    episode.error && h("p", { class: "card notice" }, episode.error),
    h("div", { class: "split" }, card("Branches", calls.length ? branches(calls, places, goTo) : empty("It has made no call.")), rewardCard(episode)),
    calls.length > 0 && toolbar({ id: episode.id, calls: calls.length, parameters, goTo, open }),
    list.element,
    cut && empty(`These are its first ${count(calls.length, "call")}; forgeway show has all.`),
  ];
}

/** A call stays in the lane of its parent, or of a base that nothing extends, if it is the first. Others open a lane. */
function branches(calls, places, goTo) {
  const extended = new Set(calls.map((call) => call.parent_id));
  const lanes = [];
  const tips = new Map();
  let opened = 0;
  for (const call of calls) {
    const before = call.parent_id ?? (extended.has(call.base_id) ? null : call.base_id);
    lanes.push(tips.get(before) ?? opened++);
    tips.delete(before);
    tips.set(call.id, lanes.at(-1));
  }
  const x = (at) => RADIUS + 2 + at * ACROSS;
  const y = (at) => RADIUS + 2 + lanes[at] * DOWN;
  const edges = calls.map((call, at) => {
    const from = places.get(call.parent_id ?? call.base_id);
    if (from === undefined) return null;
    const turn = lanes[from] === lanes[at] ? "" : `V${y(at) - 12}q0,12 12,12`;
    return svg("path", { class: call.parent_id ? "" : "broken", d: `M${x(from)},${y(from)}${turn}H${x(at)}` });
  });
  const nodes = calls.map((call, at) => {
    const name = `Call ${at + 1}${call.fork_reason ? `, a fork: ${call.fork_reason}` : ""}`;
    const onclick = onPlainClick(() => goTo(at));
    return svg(
      "a",
      { href: href("episode", { id: call.id }), class: `${call.fork_reason ? "forked" : ""} ${call.excluded ? "excluded" : ""}`, onclick },
      svg("title", {}, name),
      svg("circle", { cx: x(at), cy: y(at), r: RADIUS }),
      svg("text", { x: x(at), y: y(at) + 4 }, String(at + 1)),
    );
  });
  const size = { width: x(calls.length - 1) + RADIUS + 2, height: (opened - 1) * DOWN + 2 * RADIUS + 4 };
  const forks = calls.filter((call) => call.fork_reason).map((call) => places.get(call.id));
  const forkLinks = forks.slice(0, MOST_FORK_LINKS).map((at) => callLink(calls, at, goTo));
  return [
    h("div", { class: "scroll", style: { "max-height": "20rem" } }, svg("svg", { class: "branches", ...size }, edges, nodes)),
    h("p", { class: "legend" }, "A solid line extends a prompt token for token; a dashed one is a broken prefix. A dashed circle is not trained on."),
    forks.length > 0 && h("p", { class: "row" }, `${count(forks.length, "fork")}:`, forkLinks, forks.length > MOST_FORK_LINKS && "…"),
  ];
}

function rewardCard(episode) {
  const { parts, metadata } = episode;
  const rows = parts.map((part) => [part.name, number(part.value, REWARD_DIGITS), number(part.weight)]);
  if (parts.length > 1) rows.push([h("b", {}, "total"), h("b", {}, number(totalReward(episode), REWARD_DIGITS)), ""]);
  const noted = Object.keys(metadata).length > 0;
  return card(
    "Reward",
    rows.length ? table(["Part", "Value", "Weight"], rows) : empty("It has none."),
    noted && h("details", { open: JSON.stringify(metadata).length < 300 }, h("summary", {}, "Metadata"), h("pre", { class: "parts whole" }, JSON.stringify(metadata, null, 2))),
  );
}

const callLink = (calls, at, goTo) => h("a", { href: href("episode", { id: calls[at].id }), onclick: onPlainClick(() => goTo(at)) }, `Call ${at + 1}`);

function callCard(calls, at, places, goTo) {
  const call = calls[at];
  const from = places.get(call.parent_id ?? call.base_id);
  const facts = [
    callLink(calls, at, goTo),
    from !== undefined && from !== at - 1 && faint(call.parent_id ? "continues " : "branches from ", callLink(calls, from, goTo)),
    faint(`version ${call.version}`),
    faint(`${number(call.prompt_tokens)} prompt tokens`),
    faint(`${number(call.seconds)} s`),
    badge(call.finish_reason),
    call.excluded && badge(`not trained: ${call.excluded}`, ""),
    Object.entries(call.rewards ?? {}).map(([name, reward]) => h("span", {}, `${name} ${signed(reward)}`)),
    call.advantage != null && h("span", {}, `advantage ${signed(call.advantage)}`),
  ];
  return h(
    "section",
    { class: "card stack tight call", tabindex: -1 },
    h("div", { class: "row" }, facts),
    call.offered_tools > 0 && offeredTools(call),
    conversation(call),
    tokens(call, calls.length <= OPEN_TOKENS),
  );
}
