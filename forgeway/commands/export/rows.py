"""Turns an episode into export rows, one for each branch. Pure.

Branches share prefixes, so a reply can appear in several rows.
Invariant: each reply is trained on once. Only in its first row does it have `weight` 1 and a `loss_mask` of 1.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from ... import jsontext
from ...pool import Record


def branch_rows(
    episode: Record, calls: Sequence[Record], *, tokens: bool, others: Collection[str] = ("other_model",)
) -> Iterator[Record]:
    """`others` are the values of `excluded` that mark a call as someone else's than the agent's.

    An upstream is the agent only if it is the episode's one model.
    """
    if len({call["model"] for call in calls}) > 1:
        others = (*others, "upstream")
    by_id = {call["id"]: call for call in calls}
    delivered = [call for call in calls if call["delivered"] and call["excluded"] not in ("late", *others)]
    parents = {call["parent_id"] for call in delivered}
    leaves = [call for call in delivered if call["id"] not in parents]
    counted: set[str] = set()
    for branch, leaf in enumerate(leaves):
        path = list(_ancestry(leaf, by_id, "parent_id"))[::-1]
        new_calls = [call for call in path if call["id"] not in counted and call["excluded"] not in others]
        counted.update(call["id"] for call in new_calls)
        # A call is stored as a difference from its base call, which need not be its parent.
        bases = list(_ancestry(leaf, by_id, "base_id"))
        tools: Any = next((call["tools"] for call in bases if call["tools"] is not None), [])
        row = {
            "episode_id": episode["id"],
            "branch": branch,
            "group_id": episode["group_id"] or "",
            **{name: episode[name] for name in ("task", "domain", "split", "state", "reward")},
            "user": episode["subject"] or "",
            "version": min(call["version"] for call in path),
            "metadata": episode["metadata"],  # JSON text, as Postgres sent it
            "tools": jsontext.dumps(tools).decode(),
            "messages": jsontext.map_leaves(_messages(bases, path, new_calls), _well_formed),
        }
        if tokens:
            row |= _tokens(bases, new_calls)
        yield row


def _ancestry(call: Record | None, by_id: Mapping[str, Record], link: str) -> Iterator[Record]:
    while call:
        yield call
        call = by_id.get(call[link])


def _apply_differences(differences: Sequence[tuple[int, list[Any]]]) -> list[Any]:
    """Each difference is the length of the prefix to keep, and the items to append. The newest is listed first."""
    whole: list[Any] = []
    for prefix_length, appended in reversed(differences):
        whole[prefix_length:] = appended
    return whole


def _messages(bases: Sequence[Record], path: Sequence[Record], new_calls: Sequence[Record]) -> list[Record]:
    messages = _apply_differences([(call["base_messages"], call["new_messages"]) for call in bases])
    messages.append(bases[0]["reply"])
    for call in path:
        # The model saw its own reasoning, even where the client did not send it back.
        if reasoning := call["reply"].get("reasoning_content"):
            messages[call["num_messages"]] = messages[call["num_messages"]] | {"reasoning_content": reasoning}
    counted = {call["num_messages"] for call in new_calls}
    return [
        message | {"weight": int(at in counted)} if message["role"] == "assistant" else message
        for at, message in enumerate(messages)
    ]


def _tokens(bases: Sequence[Record], new_calls: Sequence[Record]) -> Record:
    ids = _apply_differences([(call["base_tokens"], call["new_ids"] + call["completion_ids"]) for call in bases])
    mask, logprobs, advantages = [0] * len(ids), [0.0] * len(ids), [0.0] * len(ids)
    versions = [-1] * len(ids)
    for call in new_calls:
        size = len(call["completion_ids"])
        span = slice(call["prompt_tokens"], call["prompt_tokens"] + size)
        if call["excluded"] == "bad_logprobs":
            continue
        mask[span] = [1] * size
        versions[span] = _token_versions(call)
        advantages[span] = [call["advantage"] or 0.0] * size
        if len(call["logprobs"]) == size and math.isfinite(sum(call["logprobs"])):
            logprobs[span] = call["logprobs"]
    return {"input_ids": ids, "loss_mask": mask, "logprobs": logprobs, "advantages": advantages, "versions": versions}


def _token_versions(call: Record) -> list[int]:
    """Where spans overlap, the oldest of their versions."""
    versions = [call["version"]] * len(call["completion_ids"])
    for span in sorted(call["version_spans"] or (), key=itemgetter("version"), reverse=True):
        versions[span["start"] : span["end"]] = [span["version"]] * (span["end"] - span["start"])
    return versions


def _well_formed(value: Any) -> Any:
    """Replaces lone surrogates with U+FFFD, because Arrow accepts only valid UTF-8."""
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return value
