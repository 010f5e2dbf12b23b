"""The tokens with which an upstream's call is stored."""

import pytest

from forgeway import jsontext
from forgeway.gateway.call.history import Histories
from forgeway.gateway.call.placement import Placement
from forgeway.gateway.conversation import Head, Message, Request
from forgeway.gateway.importing.replies import ImportCodec
from forgeway.gateway.upstreams import recording
from forgeway.gateway.upstreams.replies import Answer
from forgeway.pool import EarlierCall
from tests.support.model_families import FAMILIES, PLAIN, QUESTION, TOOLS, call, codec_of, parse

NAME = TOOLS[0]["function"]["name"]
ONE_CALL_AT_A_TIME = next(family for family in FAMILIES if not family.parallel_calls)


async def record(codec, messages, reply, earlier=None, *, cut_off=False):
    """`earlier` is the row of the episode's first call, which asked `QUESTION`."""
    history = await Histories().of(Request(model="theirs", messages=messages, tools=TOOLS), messages, scope=None)
    parent, base_ids = None, []
    if earlier:
        stored, tokens = jsontext.dumps(earlier.reply).decode(), len(earlier.completion_ids)
        candidate = EarlierCall(
            earlier.id, "e", len(QUESTION), earlier.tools_digest, stored, None, tokens, True, None, is_upstream=True
        )
        parent, base_ids = history.echoed(len(QUESTION), [candidate]), earlier.new_ids + earlier.completion_ids
    head = Head(id=f"call{len(messages)}", model="theirs", created=0, prompt_tokens=0)
    answer = Answer(message=reply, cut_off=cut_off, id=None, prompt_tokens=0, completion_tokens=0, cached_tokens=0)
    recorded = recording.Recorded(head, "chat", 0, "theirs", answer, {}, 0)
    return recording.as_row(recorded, Placement(history, "e", parent=parent), base_ids, codec)


@pytest.mark.parametrize("family", [PLAIN, ONE_CALL_AT_A_TIME], ids=lambda family: family.name)
async def test_parallel_calls_are_stored_as_far_as_the_model_can_write_them(family):
    codec = ImportCodec.sharing(codec_of(family))
    reply = Message("assistant", tool_calls=(call(NAME, "aaaaaaaaa"), call(NAME, "bbbbbbbbb")))
    first = await record(codec, QUESTION, reply)
    read, _ = parse(codec, first.completion_ids, prompt=first.new_ids, tools=TOOLS)
    assert len(read.tool_calls) == (2 if family.parallel_calls else 1)

    results = [Message("tool", f"result-{one.id[0]}", tool_call_id=one.id) for one in reply.tool_calls]
    second = await record(codec, [*QUESTION, reply, *results], Message("assistant", "Done."), first)
    assert second.base_id == first.id
    assert all(result.content in codec.decode(second.new_ids) for result in results)


async def test_a_reply_that_was_cut_off_is_not_learned_but_is_context_for_the_next():
    codec, reply = ImportCodec.sharing(codec_of(PLAIN)), Message("assistant", "It begins and")
    first = await record(codec, QUESTION, reply, cut_off=True)
    messages = [*QUESTION, reply, Message("user", "Go on.")]
    second = await record(codec, messages, Message("assistant", "It ends."), first)
    assert (first.completion_ids, second.parent_id) == ([], first.id)
    assert first.new_ids + second.new_ids == codec.encode(messages, TOOLS)


async def test_a_conversation_that_cannot_be_tokenized_is_stored_as_text(monkeypatch):
    monkeypatch.setattr(recording, "TOKENS", 10)
    messages = [Message("user", "Far too long. " * 10_000)]
    row = await record(ImportCodec.sharing(codec_of(PLAIN)), messages, Message("assistant", "Yes."))
    assert (row.new_ids, row.completion_ids, row.reply["content"]) == ([], [], "Yes.")
