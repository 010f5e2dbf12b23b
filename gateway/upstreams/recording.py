"""The row that records an upstream's call. Pure.

The provider's tokens are unknown, and of another vocabulary. So the row gets the ids that the model being trained would
have had for the same text, as an imported call does, and `forgeway sft` can learn from it.

Invariant: text that this model cannot render never fails the call. The row then has no reply's ids to learn from.
"""

from typing import NamedTuple

from forgeway.pool import NewCall

from ..call.echo import Echo
from ..call.forks import common_length
from ..call.placement import Placement
from ..conversation import Head, Refusal, Request
from ..importing.replies import ImportCodec
from .replies import Answer

TOKENS = 2**20
"""A prompt far past this many tokens is recorded as text only."""


class Recorded(NamedTuple):
    """What is known of a call besides its request."""

    head: Head
    protocol: str
    version: int
    providers_model: str
    answer: Answer
    unsent_fields: dict[str, object]
    seconds: float


def as_row(recorded: Recorded, placement: Placement, base_ids: list[int], codec: ImportCodec) -> NewCall:
    """`base_ids` are those of the prompt and the reply that the request continues."""
    request, parent, answer = placement.history.request, placement.parent, recorded.answer
    try:
        base_tokens, new_ids = _prompt_ids(request, parent, base_ids, codec)
        completion_ids = _reply_ids(request, answer, codec)
    except (Refusal, RecursionError):
        base_tokens, new_ids, completion_ids = 0, [], []
    base_id, base_messages = (parent.call.id, parent.call.num_messages) if parent else (None, 0)
    forked = base_tokens < len(base_ids)
    sampling: dict[str, object] = {
        "upstream": {
            "model": recorded.providers_model,
            "id": answer.id,
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
        }
    }
    if recorded.unsent_fields:
        sampling["asked"] = recorded.unsent_fields
    return NewCall(
        id=recorded.head.id,
        episode_id=placement.episode_id,
        protocol=recorded.protocol,
        model=request.model,
        version=recorded.version,
        subject=request.subject,
        history=placement.history.digests[-1],
        tools_digest=placement.history.tools_digest,
        instructed=request.instructions is not None,
        tools=None if parent else request.tools,
        parent_id=None if forked else base_id,
        fork_reason="template" if forked else None,
        base_id=base_id,
        base_tokens=base_tokens,
        base_messages=base_messages,
        new_messages=[message.to_chat() for message in request.messages[base_messages:]],
        new_ids=new_ids,
        sampling=sampling,
        completion_ids=completion_ids,
        reply=answer.message.to_chat(),
        finish_reason=answer.finish_reason,
        excluded="upstream",
        seconds=recorded.seconds,
        # The episode waited all this time for someone else, so it does not count against the policy's speed.
        queued_seconds=recorded.seconds,
    )


def _prompt_ids(request: Request, parent: Echo | None, base: list[int], codec: ImportCodec) -> tuple[int, list[int]]:
    """How many of the base's ids the prompt starts with, and the ids that follow them."""
    # A model that makes one call at a time has only the first of several among its reply's ids.
    if parent and parent.call.reply_tokens and len(codec.split_calls([parent.reply])) == 1:
        new_ids = codec.extend(
            request.messages,
            request.tools,
            reply_at=parent.call.num_messages,
            reply_ids=base[-parent.call.reply_tokens :],
            appended=parent.appended,
            limit=TOKENS,
        )
        if new_ids is not None:
            return len(base), new_ids
    ids = codec.encode(request.messages, request.tools, limit=TOKENS)
    shared = common_length(base, ids)
    return shared, ids[shared:]


def _reply_ids(request: Request, answer: Answer, codec: ImportCodec) -> list[int]:
    reply, last_role = answer.message, request.messages[-1].role
    # A reply that was cut off, or that completes a prefill, is not a whole turn, and would teach a wrong end or start.
    if answer.cut_off or last_role == "assistant" or not (reply.content or reply.tool_calls):
        return []
    return codec.reply_ids(reply, after_tool=last_role == "tool")
