"""Placing a request: which episode it belongs to, and which of that episode's replies it continues.

Under `/e/{episode}` the URL names the episode. On the bare `/v1` it is inferred from the reply that the request sends
back. An inferred episode never branches, because only one call at a time can reserve its last reply, and an ambiguous
match starts a new episode.
"""

import asyncio
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from forgeway.ids import new_id
from forgeway.pool import RESERVATION_SECONDS, EpisodeState, NewEpisode, Pool

from .. import offload
from ..conversation import Message, Refusal, Request
from . import echo
from .echo import Echo
from .forks import Fork, explain, explain_removal
from .history import Continued, Histories, History
from .references import resolved_messages

_RESERVE_PAUSES = (0.05, 0.1, 0.2, *[0.5] * 2 * RESERVATION_SECONDS)
"""Together they outlast a reservation, so that one left by a killed gateway is waited out."""


class Caller(NamedTuple):
    episode_id: str | None
    """None on the bare `/v1`."""
    has_episode_key: bool
    owner: bytes
    """A digest of the API key."""


class Placement(Struct, frozen=True):
    history: History
    episode_id: str
    episode: EpisodeState | None = None
    """None if the episode is new, or was found by inference."""
    new_episode: NewEpisode | None = None
    parent: Echo | None = None
    """The latest earlier reply that the request sends back unchanged."""
    fork: Fork | None = None
    inferred: bool = False
    reserved: bool = False
    """Whether this call holds the reservation of its parent."""

    @property
    def has_budget(self) -> bool:
        return self.episode is not None and self.episode.calls_left is not None

    @property
    def is_anonymous(self) -> bool:
        """Whether the call starts an inferred episode, which nobody can score unless the call gets its reply."""
        return self.inferred and self.new_episode is not None


async def place(
    pool: Pool, histories: Histories, request: Request, caller: Caller, *, reserve: bool = True, branches: bool = True
) -> Placement:
    """Without `branches`, a request that sends back no stored reply is not compared with the episode's other calls."""
    episode_id = caller.episode_id
    messages = await resolved_messages(pool, request, episode_id, caller.owner)
    if request.previous_id is not None:
        episode_id, earlier = await _previous_response(pool, histories, request.previous_id, caller)
        messages = earlier + messages
    if request.instructions is not None:
        messages = [Message("system", request.instructions), *messages]
    history = await histories.of(request, messages, scope=caller)
    if episode_id is None:
        return await _infer_episode(pool, history, caller, reserve)
    return await _place_in_episode(pool, history, episode_id, caller, branches)


def check_access(episode_id: str, episode: EpisodeState | None, caller: Caller) -> None:
    if episode is None:
        if caller.has_episode_key:
            raise Refusal(404, "episode_not_found", f"episode {episode_id} was erased or pruned; open a new group")
    elif episode.origin == "group" and not caller.has_episode_key:
        raise Refusal(401, "invalid_api_key", f"episode {episode_id} has a key of its own; use its api_key")
    elif episode.origin == "inferred" and episode.owner != caller.owner:
        raise Refusal(401, "invalid_api_key", f"episode {episode_id} was started under another key; use that key")


async def _previous_response(
    pool: Pool, histories: Histories, call_id: str, caller: Caller
) -> tuple[str, list[Message]]:
    """The episode and the messages of the call that `previous_response_id` names, without its instructions."""
    if previous := histories.continued(call_id) or await _stored_response(pool, call_id):
        episode, _ = await pool.calls.begin(previous.episode_id, None)
        same_owner = episode is not None and episode.owner == caller.owner
        same_episode = episode is not None and previous.episode_id == caller.episode_id
        if same_episode or (not caller.episode_id and same_owner):
            return previous.episode_id, previous.messages
    why = f"there is no response {call_id!r} under this base URL and key; send the whole history instead"
    raise Refusal(404, "previous_response_not_found", why, param="previous_response_id")


async def _stored_response(pool: Pool, call_id: str) -> Continued | None:
    stored = await pool.calls.conversation(call_id)
    if stored is None:
        return None
    chats = [*stored.messages[1:], stored.reply] if stored.instructed else [*stored.messages, stored.reply]
    return Continued(stored.episode_id, await asyncio.to_thread(list, map(Message.from_chat, chats)))


async def _place_in_episode(pool: Pool, history: History, episode_id: str, caller: Caller, branches: bool) -> Placement:
    at = history.last_reply_at()
    episode, candidates = await pool.calls.begin(episode_id, None if at is None else history.digests[at])
    check_access(episode_id, episode, caller)
    if episode is None:
        return Placement(history, episode_id, new_episode=NewEpisode("named", history.default_task()))
    if episode.state != "open":
        raise _episode_finished(episode_id, episode.state)
    parent, fork = None, None
    if at is not None:
        find_parent = partial(history.echoed, at, candidates, history.request.previous_id)
        parent = await offload.run(find_parent, heavy=history.is_large_at(at))
    if branches and episode.last_call_id is not None and (parent is None or parent.call.child_id):
        parent, fork = await _find_branch_point(pool, history, episode_id, parent, episode.last_call_id)
    return Placement(history, episode_id, episode, parent=parent, fork=fork, inferred=episode.origin == "inferred")


async def _find_branch_point(
    pool: Pool, history: History, episode_id: str, parent: Echo | None, last_call_id: str
) -> tuple[Echo | None, Fork | None]:
    """For a request that does not extend the end of a branch: the latest reply that it keeps, and what it changed."""
    messages = history.request.messages
    prefixes = await pool.calls.with_histories(episode_id, history.digests)
    parent = parent or await asyncio.to_thread(history.latest_echo, prefixes)
    # Only delivered calls count: a retry after a reply that never arrived does not start a branch.
    parent_at = parent.call.num_messages if parent else -1
    if later := [call for call in prefixes if call.delivered and call.num_messages > parent_at]:
        nearest_id: str | None = max(later, key=lambda call: (call.num_messages, call.id)).id
    elif parent:
        nearest_id = parent.call.child_id
    else:
        nearest_id = None if prefixes else last_call_id
    # A request that has dropped an old exchange shares its start with an early call, but goes on from the latest.
    has_later_reply = any(message.role == "assistant" for message in messages[parent_at + 1 :])
    if nearest_id not in (None, last_call_id) and has_later_reply:
        latest = await pool.calls.conversation(last_call_id)
        if latest and (fork := await asyncio.to_thread(explain_removal, messages, last_call_id, latest)):
            return parent, fork
    if nearest_id and (nearest := await pool.calls.conversation(nearest_id)):
        return parent, await asyncio.to_thread(explain, messages, history.request.tools, nearest_id, nearest)
    return parent, None


async def _infer_episode(pool: Pool, history: History, caller: Caller, reserve: bool) -> Placement:
    at = history.last_reply_at()
    # A retry can arrive while its first attempt still holds the reservation: its client left, or its gateway was killed.
    for pause in _RESERVE_PAUSES:
        if at is None or not (matches := await _matching_open_replies(pool, history, at, caller)):
            break
        delivered = [call_id for call_id, match in matches.items() if match.call.delivered]
        chosen = await pool.open_replies.reserve(delivered or matches) if reserve else next(iter(matches))
        if chosen is not None:
            parent = matches[chosen]
            return Placement(history, parent.call.episode_id, parent=parent, inferred=True, reserved=reserve)
        await asyncio.sleep(pause)
    new_episode = NewEpisode("inferred", history.default_task(), caller.owner)
    return Placement(history, new_id("ep"), new_episode=new_episode, inferred=True)


async def _matching_open_replies(pool: Pool, history: History, at: int, caller: Caller) -> dict[str, Echo]:
    """The open replies that the message could be, by call id. All have the same tokens, so any of them will do."""
    message = history.request.messages[at]
    key, named = history.conversation_key(caller.owner, at), echo.call_named_by(message)
    heavy = history.is_large_at(at)
    digest = await offload.run(partial(echo.message_digest, message), heavy=heavy)
    found = await pool.open_replies.find(key, digest, named)
    replies = {reply.call.id: reply for reply in found if named in (None, reply.call.id)}
    candidates = [reply.call for reply in replies.values()]
    echoes = await offload.run(partial(echo.find_echoes, message, candidates, tools=history.request.tools), heavy=heavy)
    # Another client's reply may merely start with the same text as ours, as `17` does with `1`. So accept added text
    # only where clients do add it: after a stop string, or on new lines.
    echoes = [one for one in echoes if not one.appended or one.call.overhang or "\n" in one.appended]
    matches = {one.call.id: one for one in echoes if replies[one.call.id].episode_state == "open"}
    if echoes and not matches:
        raise _episode_finished(echoes[0].call.episode_id, replies[echoes[0].call.id].episode_state)
    unambiguous = len({replies[call_id].tokens_digest for call_id in matches}) == 1
    return matches if unambiguous else {}


def _episode_finished(episode_id: str, state: str) -> Refusal:
    return Refusal(403, "episode_finished", f"episode {episode_id} is {state} and takes no more calls; start a new one")
