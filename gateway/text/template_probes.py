"""Finds out what a chat template supports, and which tool-call format it writes, by rendering dummy messages.

A model's name is never consulted: a fine-tuned model keeps its family's template under any name. A format is chosen
only if it parses back a call that the template itself rendered.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..conversation import Message, Refusal, Tool, ToolCall
from . import dummy, plain_tools
from .dummy import ANSWER_TURN, CALL_TURN, RESULT_TURN, SYSTEM_TURN, USER_TURN
from .formats import GRANITE, GRANITE_MARKER, TAGGED_JSON, Format, Spec, declared_format
from .grammar import REASONING_FIELDS, Grammar
from .template import ChatTemplate, TemplateSupport
from .tool_calls import Block, json_object
from .tool_calls.blocks import compiled
from .vocabulary import unmarked


@dataclass(frozen=True)
class Prober:
    """Renders dummy messages with the workarounds that `supports` calls for."""

    template: ChatTemplate
    supports: TemplateSupport

    def render(self, *messages: Message, tools: Sequence[Tool] = (dummy.TOOL,), prompt: bool = False) -> str:
        """Marked text, or an empty string if the template rejects the messages."""
        try:
            return self.template.render(messages, tools, self.supports, prompt=prompt)
        except Refusal:
            return ""

    def render_reply(self, reply: Message) -> str:
        """Only what follows the user's question, since the system prompt may show an example of a call."""
        return self.render(USER_TURN, reply).rpartition(dummy.QUESTION)[2]

    def call_block(self, grammar: Grammar, call: ToolCall = dummy.CALL) -> Block | None:
        """The call as the template writes it, or None if `grammar` does not parse it back."""
        text = unmarked(self.render_reply(Message("assistant", tool_calls=(call,))))
        syntax = grammar.format.calls
        if syntax.bare:
            # Nothing marks where such a call starts or ends, and Llama's is a whole turn.
            text = text[text.find("{") : text.rfind("}") + 1]
        expected = [(call.name, json.loads(call.arguments))]
        for block in grammar.blocks(text, [dummy.TOOL]):
            calls = [(parsed.name, json_object(parsed.arguments)) for parsed in block.calls]
            # A call that is only found without its opening marker is in another family's format.
            if calls == expected and compiled(syntax.opening).match(block.text):
                return block
        return None


def probe_template(
    template: ChatTemplate, response_template: Spec | None, formats: Sequence[Format]
) -> tuple[TemplateSupport, Grammar]:
    """What the template supports, and the grammar of its replies. If none of `formats` fits, tools are plain text."""
    supports = _probe_roles(Prober(template, TemplateSupport()))
    declared = declared_format(response_template) if response_template else None
    for parsed_arguments in (True, False):
        for format_ in _candidates([one for one in formats if one is not GRANITE], declared):
            prober = Prober(template, replace(supports, parsed_arguments=parsed_arguments, id_style=format_.ids))
            if _writes(prober, grammar := Grammar(format_)):
                return _probe_tools(prober, grammar), grammar
    if GRANITE in formats and GRANITE_MARKER in Prober(template, supports).render(USER_TURN, prompt=True):
        prober = Prober(template, replace(supports, call_list_marker=template.vocabulary.mark(GRANITE_MARKER)))
        if _writes(prober, grammar := Grammar(GRANITE)):
            return _probe_tools(prober, grammar), grammar
    supports = replace(supports, tool_calls=False, call_example=template.vocabulary.mark(plain_tools.EXAMPLE))
    return supports, Grammar(_plain_text_format(declared))


def _candidates(ours: list[Format], declared: Format | None) -> list[Format]:
    """The formats to try. Ours keep a value whole, so they come first unless the tokenizer's marks other reasoning."""
    if declared is None:
        return ours
    fields = [*declared.fields, *filter(None, [declared.outside])]
    if not any(field.name in REASONING_FIELDS for field in fields):
        return [*ours, declared]
    formats = sorted(ours, key=lambda format_: format_.reasoning_end != declared.reasoning_end)
    formats.insert(sum(format_.reasoning_end == declared.reasoning_end for format_ in formats), declared)
    return formats


def _probe_roles(prober: Prober) -> TemplateSupport:
    late_system = prober.render(USER_TURN, ANSWER_TURN, SYSTEM_TURN, USER_TURN, tools=())
    return TemplateSupport(
        system_role=dummy.NOTE in prober.render(SYSTEM_TURN, USER_TURN, tools=()),
        late_system_role=_in_order(late_system, dummy.ANSWER, dummy.NOTE, dummy.QUESTION),
        repeated_roles=bool(prober.render(USER_TURN, USER_TURN, tools=())),
    )


def _probe_tools(prober: Prober, grammar: Grammar) -> TemplateSupport:
    second_call = ToolCall("call00002", dummy.TOOL_NAME, json.dumps({"key": dummy.NOTE}))
    two_calls = prober.render(USER_TURN, Message("assistant", tool_calls=(dummy.CALL, second_call)))
    full_reply = Message("assistant", dummy.ANSWER, dummy.REASONING, (dummy.CALL,))
    name_only = {"type": "function", "function": {"name": dummy.TOOL_NAME}}
    numeric_default = dummy.tool({"type": "integer", "enum": [1], "default": 1})
    call_example = None
    lists_tools = dummy.TOOL_NAME in prober.render(USER_TURN, prompt=True)
    if not lists_tools and (block := prober.call_block(grammar)):
        example = block.text.replace(dummy.TOOL_NAME, "tool_name").replace(dummy.ARGUMENT, "value")
        call_example = prober.template.vocabulary.mark(example)
    return replace(
        prober.supports,
        parallel_calls=_in_order(two_calls, dummy.ARGUMENT, dummy.NOTE),
        reasoning_with_text_and_calls=bool(prober.render(USER_TURN, full_reply)),
        name_only_tools=bool(prober.render(USER_TURN, tools=[name_only])),
        non_string_defaults=bool(prober.render(USER_TURN, tools=[numeric_default])),
        call_example=call_example,
    )


def _writes(prober: Prober, grammar: Grammar) -> bool:
    """Whether the template renders calls and their results, and the grammar parses such a call back."""
    if not prober.call_block(grammar) or (grammar.format.calls.bare and _has_call_marker(prober)):
        return False
    return _in_order(prober.render(USER_TURN, CALL_TURN, RESULT_TURN, prompt=True), dummy.ARGUMENT, dummy.RESULT)


def _has_call_marker(prober: Prober) -> bool:
    """Whether anything comes before a call's JSON that does not come before an answer."""
    before_call = prober.render_reply(CALL_TURN).partition("{")[0]
    before_answer = prober.render_reply(ANSWER_TURN).partition(dummy.ANSWER)[0]
    return before_call.strip() != before_answer.strip()


def _plain_text_format(declared: Format | None) -> Format:
    """The format for a template with no tool calls of its own, whose model is asked to write them as tagged JSON."""
    if declared is None:
        return replace(TAGGED_JSON, name="plain text")
    return replace(declared, name=f"{declared.name}, with tools as plain text", calls=TAGGED_JSON.calls)


def _in_order(text: str, *parts: str) -> bool:
    positions = [text.rfind(part) for part in parts]
    return min(positions) >= 0 and positions == sorted(positions)
