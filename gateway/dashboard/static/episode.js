// One episode: its branches, its reward, and each call in the order in which it was made.

import { get } from "./api.js";
import { badge, card, count, duration, empty, faint, h, heading, href, link, number, shorten, signed, svg, table } from "./dom.js";
import { difference, message, newMessages, tokens } from "./messages.js";

const [ACROSS, DOWN, RADIUS] = [48, 40, 13];
const OPEN_TOKENS = 6;

export async function episodePage(parameters, page) {
  const episode = await get("episode", { id: parameters.get("id") });
  const { calls, group } = episode;
  const places = new Map(calls.map((call, at) => [call.id, at]));
  const cards = calls.map((_, at) => callCard(calls, at, places));
  const goTo = (at) => {
    cards[at].focus({ preventScroll: true });
    cards[at].scrollIntoView();
  };
  if (places.has(parameters.get("id"))) page.afterShown(() => goTo(places.get(parameters.get("id"))));

  const about = [
    badge(episode.state),
    h("span", { class: "id" }, episode.id),
    h("span", {}, `${episode.domain}, ${episode.split}`),
    group && link("group", { id: group.id }, "Its group"),
    group && h("span", {}, group.step ? `trained in step ${group.step}` : group.drop_reason && `dropped: ${group.drop_reason}`),
  ];
  const took = duration(episode.started_at, episode.finished_at);
  const cut = calls.length < episode.num_calls;
  return [
    heading(shorten(episode.task, 200), about, { Reward: number(episode.reward), Calls: number(episode.num_calls), Took: took }),
    episode.error && h("p", { class: "card notice" }, episode.error),
    h("div", { class: "split" }, card("Branches", calls.length ? branches(calls, places, goTo) : empty("It has made no call.")), rewardCard(episode)),
    cards,
    cut && empty(`These are its first ${count(calls.length, "call")}; forgeway show has all.`),
  ];
}

/** A call stays in its parent's lane if it is the first to extend it. Every other call opens a lane. */
function branches(calls, places, goTo) {
  const lanes = [];
  const tips = new Map();
  let opened = 0;
  for (const call of calls) {
    lanes.push(tips.get(call.parent_id) ?? opened++);
    tips.delete(call.parent_id);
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
    const onclick = (event) => {
      event.preventDefault();
      goTo(at);
    };
    return svg(
      "a",
      { href: href("episode", { id: call.id }), class: `${call.fork_reason ? "forked" : ""} ${call.excluded ? "excluded" : ""}`, onclick },
      svg("title", {}, name),
      svg("circle", { cx: x(at), cy: y(at), r: RADIUS }),
      svg("text", { x: x(at), y: y(at) + 4 }, String(at + 1)),
    );
  });
  const size = { width: x(calls.length - 1) + RADIUS + 2, height: (opened - 1) * DOWN + 2 * RADIUS + 4 };
  return [
    h("div", { class: "scroll", style: { "max-height": "20rem" } }, svg("svg", { class: "branches", ...size }, edges, nodes)),
    h("p", { class: "legend" }, "A solid line extends a prompt token for token; a dashed one is a broken prefix. A dashed circle is not trained on."),
  ];
}

function rewardCard({ parts, metadata }) {
  const rows = parts.map((part) => [part.name, number(part.value), number(part.weight)]);
  const total = parts.reduce((sum, part) => sum + part.value * part.weight, 0);
  if (parts.length > 1) rows.push([h("b", {}, "total"), h("b", {}, number(total)), ""]);
  const noted = Object.keys(metadata).length > 0;
  return card(
    "Reward",
    rows.length ? table(["Part", "Value", "Weight"], rows) : empty("It has none."),
    noted && h("details", { open: JSON.stringify(metadata).length < 300 }, h("summary", {}, "Metadata"), h("pre", {}, JSON.stringify(metadata, null, 2))),
  );
}

function callCard(calls, at, places) {
  const call = calls[at];
  const from = places.get(call.parent_id ?? call.base_id);
  const facts = [
    h("b", {}, `Call ${at + 1}`),
    call.parent_id && from !== at - 1 && faint(`continues call ${from + 1}`),
    call.fork_reason && from !== undefined && faint(`keeps ${count(call.base_messages, "message")} of call ${from + 1}`),
    faint(`version ${call.version}`),
    faint(`${number(call.prompt_tokens)} prompt tokens`),
    faint(`${number(call.seconds)} s`),
    badge(call.finish_reason),
    call.excluded && badge(`not trained: ${call.excluded}`, ""),
    Object.entries(call.rewards ?? {}).map(([name, reward]) => h("span", {}, `${name} ${signed(reward)}`)),
    call.advantage != null && h("span", {}, `advantage ${signed(call.advantage)}`),
  ];
  const tools = call.tools?.length > 0 && h("details", {}, h("summary", {}, count(call.tools.length, "tool")), h("pre", {}, JSON.stringify(call.tools, null, 2)));
  return h(
    "section",
    { class: "card stack call", tabindex: -1, style: { gap: ".45rem" } },
    h("div", { class: "row" }, facts),
    call.fork_reason && difference(call),
    tools,
    newMessages(call).map((one) => message(one)),
    message(call.reply, true),
    tokens(call, calls.length <= OPEN_TOKENS),
  );
}
