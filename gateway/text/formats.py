"""How each model family writes reasoning and tool calls.

To add a format:

1. Define a `Format`. `_QWEN_XML` is an example with tags, and `_DEEPSEEK` one with JSON arguments. Bound every
   repetition in a pattern that opens something, since a reply's text is held back for as long as it may still match.
2. Add it to `FORMATS`. A model gets the first format that parses back a call rendered by its own chat template, so
   there is no list of model names to update.
3. Add a family with that template to tests/support/model_families.py. The tests in tests/gateway/text then check it
   against transformers' own rendering.
"""

from dataclasses import dataclass, replace
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from .call_ids import NAMED_IDS, SHORT_IDS, IdStyle
from .splitter import REASONING_FIELDS, Field
from .tool_calls import DeclaredCalls, JsonCalls, NamedCalls, Syntax, TaggedCalls, declared_calls, gemma
from .tool_calls.blocks import NEVER

Spec = dict[str, Any]
"""A tokenizer's `response_template`."""

MARKERS = "<think></think><tool_call></tool_call>"
"""Markers that we parse or write even if the chat template never mentions them."""

_THINK = Field("reasoning", "<think>", "</think>")
_CONTENT = Field("content", NEVER)


@dataclass(frozen=True)
class Format:
    name: str
    calls: Syntax
    fields: tuple[Field, ...] = (_THINK,)
    """The marked parts of a reply, other than calls. Where two open at one place, the first wins."""
    outside: Field | None = _CONTENT
    """The field of all other text. None drops it."""
    reasoning_end: str = "</think>"
    before_answer: str = ""
    """What the model has to write before the text of an answer."""
    start_anchor: str = NEVER
    """In a prompt, only what follows this pattern belongs to the reply."""
    ids: IdStyle | None = None
    """The form that the template needs a call's id to have."""


_NAME = r'(?P<name>[^\s<>"]{1,256}+)'
_ODD = "(?P<odd>)"
_SPACE = r"\s{0,16}+"

TAGGED_JSON = Format("tagged JSON", JsonCalls(opening="<tool_call>", closing="</tool_call>", needs_closing=True))


def _wrapped_tags(opening: str, closing: str, header: str, value_start: str, call_end: str, **rest: Any) -> TaggedCalls:
    """Tagged calls inside a pair of markers. vLLM also finds them where the model has left out the first marker."""
    return TaggedCalls(
        opening=opening,
        closing=closing,
        needs_closing=True,
        unopened=f"(?:{header}){_SPACE}(?:{value_start}|{call_end})",
        header=header,
        value_start=value_start,
        call_end=call_end,
        **rest,
    )


_PARAMETER_END = f"</parameter>|{_ODD}<{_SPACE}/{_SPACE}parameter{_SPACE}>"
_QWEN_KEY = r"(?P<key>[^<>\n]{1,256}+)"
_QWEN_XML = Format(
    "Qwen XML",
    _wrapped_tags(
        "<tool_call>",
        "</tool_call>",
        header=f"<function=(?:{_NAME}>|{_ODD}{_SPACE}{_NAME}{_SPACE}(?:>|(?=</function>)))",
        value_start=f"<parameter={_QWEN_KEY}>|{_ODD}<{_SPACE}parameter{_SPACE}={_QWEN_KEY}>",
        value_end=_PARAMETER_END,
        call_end="</function>",
        values="Python",
        own_lines=True,
    ),
)

_GLM = Format(
    "GLM",
    TaggedCalls(
        opening="<tool_call>",
        header=rf"<tool_call>{_SPACE}(?P<name>[\w.:/-]{{1,256}}+)(?={_SPACE}(?:<arg_key>|</tool_call>|\Z))",
        value_start=r"<arg_key>(?P<key>[^<]{1,256}+)</arg_key>\s*+<arg_value>",
        value_end="</arg_value>",
        call_end="</tool_call>",
    ),
)


def _name_attribute(tag: str, group: str) -> str:
    """The tag with its name in double quotes or, as vLLM forgives, in single quotes or none."""
    forgiven = rf"""<{_SPACE}{tag}{_SPACE}name{_SPACE}={_SPACE}["']?(?P<{group}>[^\s<>"']{{1,256}}+)["']?{_SPACE}>"""
    return f'<{tag} name="(?P<{group}>[^"\\n]{{1,256}}+)">|{_ODD}{forgiven}'


_MINIMAX = Format(
    "MiniMax",
    _wrapped_tags(
        "<minimax:tool_call>",
        "</minimax:tool_call>",
        header=_name_attribute("invoke", "name"),
        value_start=_name_attribute("parameter", "key"),
        value_end=_PARAMETER_END,
        call_end="</invoke>",
    ),
)

_DSML_BLOCK = f"｜DSML｜(?:(?: |function_|tool_)calls|{_ODD}tool(?:calls)?)>"
_DSML = Format(
    "DeepSeek DSML",
    _wrapped_tags(
        f"<{_DSML_BLOCK}",
        f"</{_DSML_BLOCK}",
        header=f'<｜DSML｜ ?invoke name="{_NAME}">',
        value_start=rf'<｜DSML｜ ?parameter name="(?P<key>[^"]{{1,256}}+)"(?: string="(?P<string>\w{{0,8}})"|{_ODD}) ?>',
        value_end="</｜DSML｜ ?parameter>",
        call_end="</｜DSML｜ ?invoke>",
        values="stated",
    ),
)

_LLAMA_CALL = rf'\{{{_SPACE}"(?:name|type|parameters|arguments)"'
_LLAMA = Format(
    "Llama JSON",
    JsonCalls(
        opening=rf"(?:\A{_SPACE}|(?:\A{_SPACE})?<\|python_tag\|>{_SPACE}){_LLAMA_CALL}",
        unopened=rf"(?<=\n|[.:!?] ){_LLAMA_CALL}",
        bare=True,
    ),
)

_DEEPSEEK = Format(
    "DeepSeek",
    NamedCalls(
        opening="<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
        unopened="<｜tool▁call▁begin｜>",
        # V3 and R1 fence the arguments; V3.1 does not.
        header=r"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>(?P<name>[^\s<>`{]{1,256}+)\s*+```(?:json)?"
        f"|{_NAME}<｜tool▁sep｜>)",
        call_end=rf"(?:```\s*+)?(?:<｜tool▁call▁end｜>|{_ODD}(?=<｜tool▁calls▁end｜>|<｜tool▁call▁begin｜>|\Z))",
    ),
)

_KIMI = Format(
    "Kimi",
    NamedCalls(
        opening=r"<\|tool_calls_section_begin\|>",
        closing=r"<\|tool_calls_section_end\|>",
        needs_closing=True,
        unopened=r"<\|tool_call_begin\|>",
        header=rf"<\|tool_call_begin\|>{_SPACE}(?:functions\.|{_ODD})(?P<name>[^\s<>]{{1,256}}):\d{{1,9}}{_SPACE}"
        r"<\|tool_call_argument_begin\|>",
        call_end=rf"<\|tool_call_end\|>|{_ODD}(?=<\|tool_calls_section_end\|>|<\|tool_call_begin\|>|\Z)",
    ),
    ids=NAMED_IDS,
)

_MISTRAL = Format(
    "Mistral",
    NamedCalls(
        opening=r"\[TOOL_CALLS\]",
        header=rf"\[TOOL_CALLS\]{_SPACE}(?P<name>[^\s\[{{]{{1,256}}+){_SPACE}(?:\[CALL_ID\]\w{{1,64}}+)?"
        rf"(?:\[ARGS\]|{_ODD}(?=\{{))",
        # No marker ends a call. Whatever follows its object is text.
        call_end=rf"(?=\[TOOL_CALLS\])|\Z|{_ODD}(?![\s,\]}}])(?<=\}}\s*)",
    ),
    fields=(Field("reasoning", r"\[THINK\]", r"\[/THINK\]"), _THINK),
    reasoning_end="[/THINK]",
    ids=SHORT_IDS,
)


def _json_list(marker: str) -> JsonCalls:
    return JsonCalls(opening=rf"(?:{marker}){_SPACE}\[?", closing=r"\](?!\s*+[,}\]])", needs_closing=True)


_MISTRAL_LIST = replace(_MISTRAL, name="Mistral JSON", calls=_json_list(r"\[TOOL_CALLS\]"))

GRANITE_MARKER = "<|tool_call|>"
GRANITE = Format("Granite", _json_list(r"<\|tool_call\|>|<tool_call>"))
"""Granite 3's templates ask for this format, but never render a call themselves."""

_GEMMA = Format(
    "Gemma",
    NamedCalls(
        opening=r"<\|tool_call>",
        header=rf"<\|tool_call>{_SPACE}(?:call:|{_ODD}:)(?P<name>[^\s<{{(]{{1,256}}+)",
        arguments=gemma.read_arguments,
        call_end=rf"<tool_call\|>|{_ODD}(?=<\|tool_call>|\Z)",
    ),
    fields=(Field("reasoning", r"<\|channel>(?:thought\n?)?", r"<channel\|>"),),
    reasoning_end="<channel|>",
)

# gpt-oss often reorders, repeats or drops the parts of a header, so a header is any short run of them.
_HEADER_TOKEN = r"<\|(?:start|channel|constrain)\|>"
_HEADER_PARTS = rf"(?:[^<{{]|{_HEADER_TOKEN}){{0,64}}?"
_HEADER_START = rf"(?:{_HEADER_TOKEN}{_HEADER_PARTS}|(?<=(?:\A|<\|end\|>)\s{{0,16}}){_SPACE})"
_RECIPIENT = r"(?:to ?= ?(?!assistant\b)(?:functions[./])?|functions\.)(?P<name>[\w.:/-]{1,256}+)"
_CALL_HEADER = rf"{_HEADER_START}{_RECIPIENT}{_HEADER_PARTS}(?:<\|message\|>|(?=\{{))"
_MESSAGE_END = r"<\|end\|>|(?=<\|start\|>|<\|channel\|>)"
_HARMONY = Format(
    "harmony",
    NamedCalls(
        opening=_CALL_HEADER,
        header=_CALL_HEADER,
        # The recipient comes before the channel in the chat template, and after it in what the model samples.
        usual_header=r"(?:<\|start\|>assistant)?(?: ?to=[^\s<]+<\|channel\|>\w+|<\|channel\|>\w+ to=[^\s<]+)"
        r" ?(?:<\|constrain\|> ?)?\w*<\|message\|>",
        call_end=rf"<\|call\|>|{_MESSAGE_END}|\Z",
        hides_header=True,
    ),
    fields=(
        Field(
            "reasoning",
            rf"(?:<\|start\|>{_HEADER_PARTS})?<\|channel\|> ?analysis(?:{_HEADER_PARTS}<\|message\|>)?",
            _MESSAGE_END,
            repeats=True,
        ),
        Field("answer", rf"(?:{_HEADER_START}{_RECIPIENT}|{_HEADER_TOKEN}){_HEADER_PARTS}<\|message\|>", _MESSAGE_END),
        # What is left of a header that is broken or cut off.
        Field("answer", rf"{_HEADER_TOKEN}(?:assistant|commentary|final|json)?|<\|message\|>|<\|end\|>", ""),
    ),
    reasoning_end="<|end|>",
    before_answer="<|channel|>final<|message|>",
)

FORMATS_OF_0_1 = (TAGGED_JSON, _QWEN_XML, _GLM, _MINIMAX, _LLAMA, _DEEPSEEK, _DSML, _HARMONY)
"""Release 0.1 gave any other family its tools as plain text, and its experiments were trained on those prompts."""
FORMATS = (*FORMATS_OF_0_1, _KIMI, _MISTRAL, _MISTRAL_LIST, _GEMMA, GRANITE)


def declared_format(response_template: Spec) -> Format:
    """The format that a tokenizer describes. Raises ValueError if the description is not valid."""
    template = load_response_template(response_template)
    fields = {
        name: Field(name, _pattern(field.open_re), _pattern(field.close_re), field.repeats)
        for name, field in template.fields.items()
    }
    calls = fields.pop(declared_calls.FIELD, None)
    outside = fields.pop(template.implicit or "", None)
    closers = [field.close_literals for name, field in template.fields.items() if name in REASONING_FIELDS]
    return Format(
        "its own response template",
        DeclaredCalls(opening=calls.opening if calls else NEVER, template=template),
        fields=tuple(fields.values()),
        outside=outside,
        reasoning_end=next((literals[0] for literals in closers if literals), "</think>"),
        start_anchor=template.start_anchor_re.pattern,
    )


def _pattern(compiled: Any) -> str:
    return NEVER if compiled is None else str(compiled.pattern)
