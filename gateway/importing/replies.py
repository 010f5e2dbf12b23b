"""Turns a written conversation into the calls that the gateway would have stored for it.

Invariants:
- Each prompt has the ids that the gateway would have built, so fine-tuning and serving see the same tokens.
- Each reply has the ids that the model would have had to sample, up to and including the token that ends its turn.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Self

from msgspec.structs import replace

from forgeway.ids import new_id
from forgeway.pool import NewCall

from ..conversation import Message
from ..text import Codec, dummy
from ..text.template import split_parallel_calls
from ..text.vocabulary import MARK, unmarked
from .files import BadRecord
from .trajectories import Trajectory


class ImportCodec(Codec):
    """A codec that can also tokenize a reply's text. That must never be done to the policy's, which has its sampled ids."""

    @classmethod
    def sharing(cls, codec: Codec) -> Self:
        """One that uses the tokenizer, the template and the cache that this codec has loaded."""
        shared = cls.__new__(cls)
        vars(shared).update(vars(codec))
        return shared

    def reply_ids(self, reply: Message, *, after_tool: bool) -> list[int]:
        """The reply's ids. It is rendered after a dummy history, so the cost depends only on its own length."""
        history = [dummy.USER_TURN, dummy.CALL_TURN, dummy.RESULT_TURN] if after_tool else [dummy.USER_TURN]

        def render(*messages: Message, prompt: bool = False) -> str:
            text = self._template.render([*history, *messages], self._dummy_tools(), self._supports, prompt=prompt)
            return text.partition(dummy.QUESTION)[2]

        prompt, with_reply = render(prompt=True), render(reply)
        start = self._reply_offset(prompt, with_reply)
        text = with_reply[start:]
        # Some generation prompts open the reasoning, which their template then leaves out of a finished turn.
        only_in_prompt, closer = unmarked(prompt[start:]), self._vocabulary.mark(self._grammar.reasoning_end)
        if only_in_prompt and self._grammar.in_reasoning_after(only_in_prompt) and closer not in text:
            text = reply.reasoning + closer + text
        if self._turns.ends_with_next_header:
            if reply.tool_calls:
                following = render(dummy.CALL_TURN, dummy.RESULT_TURN).rpartition(dummy.ARGUMENT)[2]
            else:
                following = render(dummy.ANSWER_TURN, dummy.USER_TURN).partition(dummy.ANSWER)[2]
            text += self._turns.split_at_ending(following)[1]
        ids = self._vocabulary.encode(text)
        for at, id_ in enumerate(ids):
            if id_ in self.stop_ids:
                return ids[: at + 1]
        return [*ids, *self.stop_ids[:1]]

    @cached_property
    def writes_reasoning(self) -> bool:
        """Whether a reply's reasoning is among its ids."""
        with_reasoning = replace(dummy.ANSWER_TURN, reasoning="Some thought.")
        return self.reply_ids(with_reasoning, after_tool=False) != self.reply_ids(dummy.ANSWER_TURN, after_tool=False)

    def split_calls(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Give each tool call a turn of its own, if the model makes only one at a time."""
        if self._supports.tool_calls and not self._supports.parallel_calls:
            return list(split_parallel_calls(messages))
        return messages

    def _reply_offset(self, prompt: str, with_reply: str) -> int:
        """Where the two texts first differ or, if that is inside a control token, where that token starts."""
        offset = len(commonprefix([prompt, with_reply]))
        last_mark = prompt.rfind(MARK, 0, offset + len(MARK))
        if last_mark >= 0 and offset < len(prompt):
            token = MARK + self._vocabulary.marked_tokens(prompt[last_mark:])[0]
            if offset < last_mark + len(token):
                return last_mark
        return offset


def as_calls(trajectory: Trajectory, codec: ImportCodec) -> list[NewCall]:
    """One call for each reply to learn from. Each stores only the ids and messages that it adds to the call before."""
    messages, reply_indexes = _model_turns(trajectory, codec)
    if not reply_indexes:
        raise BadRecord("it has no assistant message to learn from")
    calls: list[NewCall] = []
    context_ids: list[int] = []  # the previous call's prompt and reply
    previous = 0
    for at in reply_indexes:
        reply = messages[at]
        base_id, new_ids, shared = None, None, len(context_ids)
        if calls:
            base_id, reply_ids = calls[-1].id, calls[-1].completion_ids
            new_ids = codec.extend(messages[:at], trajectory.tools, reply_at=previous, reply_ids=reply_ids)
        if new_ids is None:
            prompt = codec.encode(messages[:at], trajectory.tools)
            shared = len(commonprefix([context_ids, prompt]))
            new_ids = prompt[shared:]
        forked = shared < len(context_ids)
        call = NewCall(
            id=new_id("call"),
            episode_id=trajectory.id,
            protocol="imported",
            parent_id=None if forked else base_id,
            fork_reason="template" if forked else None,
            base_id=base_id,
            base_tokens=shared,
            base_messages=previous,
            subject=trajectory.subject,
            history=b"",
            tools_digest=b"",
            tools=None if calls else trajectory.tools,
            new_messages=[message.to_chat() for message in messages[previous:at]],
            new_ids=new_ids,
            completion_ids=codec.reply_ids(reply, after_tool=messages[at - 1].role == "tool"),
            reply=reply.to_chat(),
            finish_reason="tool_calls" if reply.tool_calls else "stop",
            excluded="imported",
        )
        calls.append(call)
        context_ids[shared:] = new_ids + call.completion_ids
        previous = at
    return calls


def unlearned_parts(trajectory: Trajectory, codec: ImportCodec) -> Iterator[str]:
    """A note for each part of the conversation that `as_calls` does not turn into tokens to learn from."""
    messages = trajectory.messages
    if messages[0].role == "assistant":
        yield "the assistant's opening message has no prompt, so it is kept as context and is not trained on"
    if messages[-1].role != "assistant":
        yield "the messages after the last reply are not stored"
    if any(message.reasoning for message in messages) and not codec.writes_reasoning:
        yield "the model's chat template leaves reasoning out, so it is stored but not learned"


def _model_turns(trajectory: Trajectory, codec: ImportCodec) -> tuple[list[Message], list[int]]:
    """The messages regrouped into the turns that the model would take, and the indexes of the replies to learn from."""
    turns: list[list[Message]] = []  # each is a message, and the tool results that follow it
    trainable: list[bool] = []
    for index, message in enumerate(trajectory.messages):
        last = turns[-1][-1] if turns else None
        if last and message.role == "tool":
            turns[-1].append(message)
        elif last and last.role == message.role == "assistant" and not last.tool_calls:
            # Logs often have a turn's text and its tool calls as two messages.
            content, reasoning = _joined(last.content, message.content), _joined(last.reasoning, message.reasoning)
            turns[-1][-1] = replace(message, content=content, reasoning=reasoning)
            trainable[-1] &= index not in trajectory.masked
        else:
            turns.append([message])
            trainable.append(index > 0 and index not in trajectory.masked)  # an opening greeting has no prompt
    messages: list[Message] = []
    reply_indexes = []
    for turn, is_trainable in zip(turns, trainable, strict=True):
        for message in codec.split_calls(turn):
            if is_trainable and message.role == "assistant" and (message.content or message.tool_calls):
                reply_indexes.append(len(messages))
            messages.append(message)
    return messages, reply_indexes


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
