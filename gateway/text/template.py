"""Renders a conversation with the model's own chat template.

Invariants:
- No message is lost. A conversation that the template would reject, or render only in part, is first rewritten into one
  that it supports.
- The output is marked text: the template's control tokens carry `MARK`, and those in a message do not.
- Any failure of the template becomes a `Refusal` with status 400.
"""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from msgspec.structs import replace
from transformers.utils.chat_template_utils import render_jinja_template

from ..conversation import Message, Refusal, Tool, in_call_order
from . import histories, plain_tools
from .call_ids import IdStyle, with_ids
from .tool_calls import json_object
from .vocabulary import MARK, Vocabulary, unmarked, well_formed


@dataclass(frozen=True)
class TemplateSupport:
    """What a chat template can render. Each False turns on a workaround; the defaults change nothing."""

    system_role: bool = True
    """If not, the system message is joined to the user's first."""
    late_system_role: bool = True
    """A system message may come after other turns. If not, it becomes a user message."""
    repeated_roles: bool = True
    """Two messages in a row may have the same role. If not, they are merged."""
    tool_calls: bool = True
    """If not, calls and their results are written as plain text."""
    parallel_calls: bool = True
    """If not, each call gets a turn of its own."""
    parsed_arguments: bool = True
    """A call's arguments are given to the template as an object. If not, as JSON text."""
    id_style: IdStyle | None = None
    """Set if the template needs a call's id to have a certain form."""
    call_list_marker: str | None = None
    """Set if the template leaves calls out, though it asks the model for a JSON list of them after this marker."""
    reasoning_with_text_and_calls: bool = True
    """One message may have all three. If not, its text is moved into its reasoning."""
    name_only_tools: bool = True
    """A tool may lack a description and parameters. If not, it gets empty ones."""
    non_string_defaults: bool = True
    """The default of a parameter with choices may be a number or null. gpt-oss's template adds it to a string."""
    empty_replies: bool = True
    """An assistant's message may have neither text nor calls. If not, it is left out."""
    stray_results: bool = True
    """A tool's result may come without its call. If not, it becomes a user message."""
    needs_user: frozenset[histories.Opening] = frozenset()
    """The openings of a conversation that get an empty user message before them."""
    call_example: str | None = None
    """Set if the template does not list the tools. We then describe them in the system prompt, with this example."""


def unrenderable(reason: str) -> Refusal:
    return Refusal(400, "invalid_conversation", reason, param="messages")


class ChatTemplate:
    def __init__(
        self, source: str, vocabulary: Vocabulary, special_tokens: Mapping[str, Any], variables: Mapping[str, Any]
    ) -> None:
        self.vocabulary = vocabulary
        # Some templates build a header from the role, as in `'<|' + role + '|>'`. Mark the start of those too.
        self._source = re.sub(r"""<\|(?=['"]|\{\{)""", MARK + "<|", vocabulary.mark(source))
        marked = {name: vocabulary.mark(token) for name, token in special_tokens.items() if isinstance(token, str)}
        self._variables = {**marked, **variables}
        self._words = frozenset(re.findall(r"\w+", source))

    def changed_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Those that could change what is rendered: the template names them, and does not have these values yet."""
        return {
            name: value
            for name, value in variables.items()
            if name in self._words and (name not in self._variables or repr(value) != repr(self._variables[name]))
        }

    def with_variables(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        other = copy(self)
        other._variables = {**self._variables, **variables}
        return other

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], supports: TemplateSupport, *, prompt: bool
    ) -> str:
        """Returns marked text. `prompt` adds the generation prompt."""
        messages = _repaired(messages, tools, supports)
        try:
            if tools and supports.call_example is not None:
                messages, tools = _with_system_text(messages, plain_tools.describe(tools, supports.call_example)), ()
            if not supports.name_only_tools:
                tools = [_with_all_fields(tool) for tool in tools]
            if not supports.non_string_defaults:
                tools = [_with_string_defaults(tool) for tool in tools]
            chat = [_template_message(message, supports) for message in self._apply_workarounds(messages, supports)]
            rendered: Any = render_jinja_template(
                [chat],
                tools=list(tools) or None,
                chat_template=self._source,
                add_generation_prompt=prompt,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and fails in any way on input it did not expect
            reason = well_formed(unmarked(str(error))[:500]) or type(error).__name__
            raise unrenderable(f"the model's chat template cannot render these messages and tools: {reason}") from None
        return str(rendered[0][0])

    def _apply_workarounds(self, messages: Sequence[Message], supports: TemplateSupport) -> Sequence[Message]:
        if supports.id_style:
            messages = with_ids(messages, supports.id_style)
        if supports.call_list_marker:
            messages = [plain_tools.with_call_list(message, supports.call_list_marker) for message in messages]
        if not supports.tool_calls:
            messages = plain_tools.as_text(messages, self.vocabulary.mark)
        elif not supports.parallel_calls:
            messages = list(split_parallel_calls(messages))
        if not supports.late_system_role:
            leading = list(takewhile(lambda message: message.role == "system", messages))
            messages = [*_merge_repeated_roles(leading), *map(_as_user, messages[len(leading) :])]
        if not supports.system_role:
            messages = [*_merge_repeated_roles([_as_user(message) for message in messages[:2]]), *messages[2:]]
        if not supports.repeated_roles:
            messages = _merge_repeated_roles(messages)
        return messages


def _repaired(messages: Sequence[Message], tools: Sequence[Tool], supports: TemplateSupport) -> list[Message]:
    repaired = in_call_order(messages)
    if not supports.empty_replies:
        repaired = histories.without_empty_replies(repaired)
    if not supports.stray_results:
        repaired = histories.with_stray_results_as_text(repaired)
    if histories.opening_of(repaired, tools) in supports.needs_user:
        repaired = histories.with_opening_user_turn(repaired)
    return repaired


def _with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    if messages and messages[0].role == "system":
        return [Message("system", f"{messages[0].content}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]


def _with_all_fields(tool: Tool) -> Tool:
    function = tool["function"]
    defaults = {"description": function.get("description") or "", "parameters": function.get("parameters") or {}}
    return {**tool, "function": function | defaults}


def _with_string_defaults(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = {key: _with_string_defaults(value) for key, value in schema.items()}
    if not isinstance(schema.get("default", ""), str) and (schema.get("enum") or schema.get("oneOf")):
        schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return schema


def _as_user(message: Message) -> Message:
    return Message("user", message.content) if message.role == "system" else message


def _merge_repeated_roles(messages: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].role == message.role != "tool" and not merged[-1].tool_calls:
            message = replace(message, content=f"{merged.pop().content}\n\n{message.content}")
        merged.append(message)
    return merged


def split_parallel_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Give each of a message's calls a turn of its own, followed by its result. The first turn keeps the text."""
    pending = deque(messages)
    while pending:
        message = pending.popleft()
        if len(message.tool_calls) < 2:
            yield message
            continue
        results = []
        while pending and pending[0].role == "tool":
            results.append(pending.popleft())
        for call in message.tool_calls:
            yield replace(message, tool_calls=(call,))
            message = Message("assistant")
            if result := next((result for result in results if result.tool_call_id == call.id), None):
                results.remove(result)
                yield result
        yield from results


def _template_message(message: Message, supports: TemplateSupport) -> dict[str, Any]:
    chat = message.to_chat()
    if message.tool_calls:
        chat["content"] = message.content  # templates expect a string, never None
        for call in chat["tool_calls"]:
            call["function"]["arguments"] = _template_arguments(call["function"]["arguments"], supports)
        if message.reasoning and message.content and not supports.reasoning_with_text_and_calls:
            chat |= {"content": "", "reasoning_content": f"{message.reasoning}\n\n{message.content}"}
    return chat


def _template_arguments(arguments: str, supports: TemplateSupport) -> str | dict[str, Any]:
    text = arguments if arguments.strip() else "{}"
    if not supports.parsed_arguments:
        return text
    parsed = json_object(text)
    # The template needs an object, so malformed arguments are wrapped in one.
    return {"arguments": text} if parsed is None else parsed
