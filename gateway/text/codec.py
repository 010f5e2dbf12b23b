"""The gateway's only way from messages to token ids and back.

Invariants:
- Sampled ids are never decoded and tokenized again. `extend` returns only the ids that follow them, so the trainer
  sees exactly the tokens that the model sampled.
- Extending a prompt renders only the new messages, so its cost does not grow with the history.
- Text from a client, a tool or the model never becomes a control token (see `vocabulary`).
"""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Self

from msgspec.structs import replace

from forgeway.errors import ForgewayError
from forgeway.hub import load_eos_ids, load_tokenizer, tokenizer_fingerprint

from ..conversation import Message, Refusal, Tool, ToolCall
from . import dummy
from .call_ids import with_ids
from .formats import FORMATS, FORMATS_OF_0_1, MARKERS, Format
from .history_probes import probe_histories
from .reply_parser import ReplyParser
from .template import ChatTemplate, TemplateSupport, unrenderable
from .template_probes import Prober, probe_template
from .turns import TurnBoundaries
from .vocabulary import Vocabulary, secret

_END_OF_PREFILL = f"x{secret()}"


class Codec:
    @classmethod
    def load(cls, model: str, *, template_kwargs: Mapping[str, Any], keep_reasoning: bool = True) -> Self:
        tokenizer, eos_ids = load_tokenizer(model), load_eos_ids(model)
        try:
            return cls(tokenizer, eos_ids=eos_ids, template_kwargs=template_kwargs, keep_reasoning=keep_reasoning)
        except ForgewayError as error:
            raise ForgewayError(f"cannot serve the model {model!r}: {error}") from None

    def __init__(
        self, tokenizer: Any, *, eos_ids: Sequence[int], template_kwargs: Mapping[str, Any], keep_reasoning: bool
    ) -> None:
        """This modifies the tokenizer, so do not use it for anything else afterwards."""
        source = tokenizer.chat_template
        if isinstance(source, dict):
            source = source.get("tool_use") or source.get("default")
        if not source:
            raise ForgewayError(
                "it has no chat template. Use its instruction-tuned version, or a copy of its folder with a "
                "chat_template.jinja in it"
            )
        source = source.removeprefix(
            "\N{BYTE ORDER MARK}"
        )  # transformers keeps it, and every prompt would start with it
        self.fingerprint: str = tokenizer_fingerprint(tokenizer.backend_tokenizer)
        self._keep_reasoning = keep_reasoning
        self._vocabulary = Vocabulary(tokenizer, markup=(source, MARKERS))
        self._template = ChatTemplate(source, self._vocabulary, tokenizer.special_tokens_map, template_kwargs)
        self._response_template = tokenizer.response_template
        self._eos_ids = [*eos_ids] if tokenizer.eos_token_id is None else [*eos_ids, tokenizer.eos_token_id]
        self._formats: Sequence[Format] = FORMATS
        self.request_variables: Mapping[str, Any] = {}
        """The template's variables that a request has set, over the experiment's."""
        self._probe()

    def _probe(self) -> None:
        """Find out how the template behaves. Any of it may depend on the template's variables."""
        self._check_template()
        try:
            self._supports, self._grammar = probe_template(self._template, self._response_template, self._formats)
        except ValueError as error:
            raise ForgewayError(f"its response_template is not valid: {error}. Mend or remove it") from None
        self._supports = probe_histories(Prober(self._template, self._supports))
        self.format = self._grammar.name
        """The name of the tool-call format, for people to read."""

        controls = self._vocabulary.controls
        eos_tokens = [token for token, id_ in controls.items() if id_ in self._eos_ids]
        self._turns = TurnBoundaries(Prober(self._template, self._supports), self._grammar, eos_tokens)
        self.stop_ids = tuple(dict.fromkeys([*(controls[token] for token in self._turns.stop_tokens), *self._eos_ids]))
        """Every token that ends an assistant's turn."""

    def with_formats_of_0_1(self) -> Self:
        """A codec for an experiment that release 0.1 created, which writes tools as that release did."""
        other = copy(self)
        other._formats = FORMATS_OF_0_1
        other._probe()
        return other

    def changed_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        return self._template.changed_variables(variables)

    def with_variables(self, variables: Mapping[str, Any]) -> Self:
        """A codec for the requests that set these variables. It probes the template again, so keep it."""
        other = copy(self)
        other._template, other.request_variables = self._template.with_variables(variables), variables
        other._probe()
        return other

    def encode(self, messages: Sequence[Message], tools: Sequence[Tool], *, limit: int | None = None) -> list[int]:
        """The ids of a whole prompt. A trailing assistant message is a prefill for the model to continue.

        Text that is far past `limit` tokens is refused before most of it is read. The caller makes the exact check.
        """
        return self._vocabulary.encode(self._render(messages, tools), first=True, limit=limit)

    def extend(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        *,
        reply_at: int,
        reply_ids: Sequence[int],
        appended: str = "",
        limit: int | None = None,
    ) -> list[int] | None:
        """The ids that follow an earlier reply in this prompt, or None if the whole prompt must be encoded again.

        `messages[reply_at]` is the client's copy of that reply, and `reply_ids` is what the model sampled for it.
        `appended` is text that the client added to the reply. It continues the reply, or becomes a turn of its own if
        the model had ended its turn.
        """
        ended = bool(reply_ids) and reply_ids[-1] in self.stop_ids
        new_messages = list(messages[reply_at + 1 :])
        if not new_messages:
            if ended:
                return None
            return self._vocabulary.encode(appended, limit=limit)
        if ended and appended.strip():
            new_messages.insert(0, Message("assistant", appended))

        # Render the new messages after a dummy history, and keep what follows the dummy reply.
        dummy_tools = self._dummy_tools() if tools else []
        reply = self._dummy_reply(messages[reply_at])
        if reply.tool_calls and (style := self._supports.id_style):
            # A result has to name its call by the id that the model wrote.
            written = re.findall(style.written, self.decode(reply_ids))
            earlier = sum(len(message.tool_calls) for message in messages[:reply_at])
            reply, *new_messages = with_ids([reply, *new_messages], style, first_number=earlier, written=written)
        try:
            if not self._keep_reasoning and self._drops_reasoning(messages, reply_at, reply_ids, dummy_tools):
                return None
            text = self._render([dummy.USER_TURN, reply, *new_messages], dummy_tools)
        except Refusal:
            return None
        last_words = dummy.ARGUMENT if reply.tool_calls else dummy.ANSWER
        before_ending, ending, rest = self._turns.split_at_ending(text.partition(last_words)[2])
        # An assistant message that was merged into the dummy reply would be skipped with it.
        merged = new_messages[0].role == "assistant" and not self._supports.repeated_roles
        # Mistral's older templates list the tools again before each user message, and here they are dummies.
        if not ending or merged or dummy.TOOL_NAME in rest:
            return None

        if not ended:
            if reply.tool_calls:
                before_ending = ""  # it is the rest of the dummy call
            return self._vocabulary.encode(appended + before_ending + ending + rest, limit=limit)
        ids = self._vocabulary.encode(ending + rest, limit=limit)
        if self._turns.ends_with_next_header and ids[0] != reply_ids[-1]:
            return ids  # the model wrote the header of another role than the one that came next
        return ids[1:]  # the model sampled the ending itself

    def opener(self, prompt_tail: Sequence[int], tool: str | None) -> list[int]:
        """The prefill that forces a call of `tool`, or of any tool if that is None."""
        start = self._turns.reply_start(self.decode(prompt_tail))
        before_name = self._vocabulary.mark(start.before_call + self._turns.before_tool_name)
        if tool is None:
            # Tokenizers join an `=` to the name that follows it, so the model has to write it itself.
            return self._vocabulary.encode(before_name.rstrip("="))
        return self._vocabulary.encode(before_name + tool + self._vocabulary.mark(self._turns.after_tool_name))

    def answer_opener(self, prompt_tail: Sequence[int]) -> list[int]:
        """The prefill after which the model writes its answer at once. A grammar has no way to close the reasoning."""
        start = self._turns.reply_start(self.decode(prompt_tail))
        if start.prefilled:
            return []
        in_reasoning = self._grammar.in_reasoning_after(start.parser_prefix)
        text = start.before_call if in_reasoning else self._grammar.format.before_answer
        return self._vocabulary.encode(self._vocabulary.mark(text))

    def parser(
        self,
        prompt_tail: Sequence[int],
        opener: Sequence[int],
        tools: Sequence[Tool],
        stop: Sequence[str],
        *,
        include_stop: bool = False,
    ) -> ReplyParser:
        """A parser for one reply. `prompt_tail` is the last 32 ids before the opener. With no tools, a call is text."""
        start = self._turns.reply_start(self.decode(prompt_tail))
        return ReplyParser(
            self._vocabulary,
            self._grammar,
            start=start,
            stop_ids=self.stop_ids,
            opener=opener,
            tools=tools,
            stop=stop,
            include_stop=include_stop,
        )

    def decode(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode(ids)

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        return self._vocabulary.token_texts(ids)

    def encode_text(self, text: str) -> list[int]:
        """The ids of plain text, with no control tokens."""
        return self._vocabulary.encode(text)

    def clear_cache(self) -> None:
        """Empty the cache of tokenized text, which may hold text that has to be erased."""
        self._vocabulary.clear_cache()

    def _check_template(self) -> None:
        messages = [dummy.USER_TURN, dummy.ANSWER_TURN, dummy.USER_TURN]
        try:
            text = self._template.render(messages, (), TemplateSupport(), prompt=True)
        except Refusal as refusal:
            raise ForgewayError(f"{refusal.message}. Check the template and its chat_template_kwargs") from None
        if dummy.QUESTION not in text:
            raise ForgewayError("its chat template leaves out a message's text. Use a template for text-only messages")
        if built := self._vocabulary.unmarked_tokens(text):
            raise ForgewayError(
                f"its chat template gets {built[0]} from pieces or from a variable, so it cannot be told from a "
                "user's text. Write the token out in the template"
            )

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        """The prompt as marked text. It ends with the generation prompt, or in the middle of a prefilled reply."""
        if not messages:
            raise unrenderable("there are no messages; send at least one")
        last = messages[-1]
        if last.role != "assistant" or last.tool_calls:
            return self._template.render(messages, tools, self._supports, prompt=True)
        if not last.content and not last.reasoning:
            return self._template.render(messages[:-1], tools, self._supports, prompt=True)
        prefilled = [*messages[:-1], replace(last, content=last.content + _END_OF_PREFILL)]
        text = self._template.render(prefilled, tools, self._supports, prompt=False)
        if _END_OF_PREFILL not in text:
            raise unrenderable(
                "the model's chat template cannot continue an assistant message; end with a user message"
            )
        return text.partition(_END_OF_PREFILL)[0]

    def _drops_reasoning(
        self, messages: Sequence[Message], reply_at: int, reply_ids: Sequence[int], tools: Sequence[Tool]
    ) -> bool:
        """Whether the template would now leave out reasoning that the earlier prompt or its reply holds."""
        history, reply = [dummy.USER_TURN], self._dummy_reply(messages[reply_at])
        must_survive = []
        # Templates keep reasoning only since the last user message, so one dummy tool step stands for all of that.
        last_user = next((at for at in reversed(range(reply_at)) if messages[at].role == "user"), 0)
        if any(message.reasoning for message in messages[last_user:reply_at]):
            history += [replace(dummy.CALL_TURN, reasoning=dummy.NOTE), dummy.RESULT_TURN]
            if dummy.NOTE in self._render(history, tools):
                must_survive.append(dummy.NOTE)
        if messages[reply_at].reasoning or self._has_reasoning(reply_ids):
            reply = replace(reply, reasoning=dummy.REASONING)
            must_survive.append(dummy.REASONING)
        if not must_survive:
            return False
        text = self._render([*history, reply, *messages[reply_at + 1 :]], tools)
        return any(reasoning not in text for reasoning in must_survive)

    def _has_reasoning(self, reply_ids: Sequence[int]) -> bool:
        """Look at the sampled ids, because clients often drop the reasoning when they send a reply back."""
        reasoning, closed, _ = self.decode(reply_ids).partition(self._grammar.reasoning_end)
        return bool(closed and reasoning.replace("<think>", "").strip())

    def _dummy_tools(self) -> list[Tool]:
        """A template may render a turn differently when there are tools, unless it is we who list them."""
        return [dummy.TOOL] if self._supports.call_example is None else []

    def _dummy_reply(self, reply: Message) -> Message:
        """A short reply that calls the same tools. The template may need their names and ids to render the results."""
        if not reply.tool_calls:
            return dummy.ANSWER_TURN
        *earlier, last = reply.tool_calls
        calls = [ToolCall(call.id, call.name, "{}") for call in earlier if self._supports.parallel_calls]
        return Message("assistant", tool_calls=(*calls, ToolCall(last.id, last.name, dummy.CALL.arguments)))
