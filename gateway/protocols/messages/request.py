"""Reads a Messages request, or the body of `count_tokens`, which is the same without `max_tokens`.

One message of the protocol may become several of ours: each tool result in a user's message is a message of its own.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ... import limits
from ...conversation import Message, Request, Tool, ToolCall
from .. import flags, reading
from ..reading import NOTHING_EARLIER, Earlier, Images, Mode, Name, Part, Schema
from .client_tools import client_tool
from .reply import MessagesExchange

# Claude Code starts its system prompt with this line. It changes on every call, so no prompt would extend the last.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*")
# Claude Code discovers tools during a conversation. These blocks only announce the change, so each becomes a sentence.
_TOOL_ANNOUNCEMENTS = {"tool_reference": "now", "tool_addition": "now", "tool_removal": "no longer"}
_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class _Tool(Struct):
    type: Name | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None


class _ChangedTool(Struct):
    name: Name | None = None
    definition: _Tool | None = None


_Parts = Annotated[list[Part], Meta(max_length=limits.PARTS)]


class _Source(Struct):
    type: str | None = None
    data: str | None = None
    content: str | _Parts | None = None


class _TextBlock(Struct):
    """A block that the model reads as text."""

    type: str
    text: str | None = None
    tool_name: Name | None = None
    tool: _ChangedTool | None = None
    title: str | None = None
    context: str | None = None
    source: str | _Source | None = None
    """A search result's address, or a document's body."""
    content: Any = None


class _Block(_TextBlock):
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: str | dict[str, Any] | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    content: str | Annotated[list[_TextBlock], Meta(max_length=limits.PARTS)] | dict[str, Any] | None = None


_Blocks = str | Annotated[list[_Block], Meta(max_length=limits.PARTS)]


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: _Blocks


class _ToolChoice(Struct):
    type: Literal["auto", "none", "any", "tool"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(Struct):
    format: reading.OutputFormat | None = None


class _Metadata(Struct):
    user_id: reading.Subject | None = None


class _Body(reading.Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=limits.MESSAGES)]
    system: _Blocks | None = None
    tools: Annotated[list[_Tool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    max_tokens: reading.TokenCount | None = None
    stop_sequences: reading.Stops | None = None
    output_config: _OutputConfig | None = None
    output_format: reading.OutputFormat | None = None
    metadata: _Metadata | None = None
    mcp_servers: Any = None


def read(raw: dict[str, Any], images: Images = "refuse", earlier: Earlier = NOTHING_EARLIER) -> MessagesExchange:
    body = reading.parse(raw, _Body)
    messages = [*_system(body.system or "", "system", images), *earlier.messages, *_messages(body.messages, images)]
    if not messages:
        raise reading.invalid("messages", "there is no content")
    tools, dropped = _tools([*(body.tools or ()), *earlier.notable, *_tools_defined_in(body.messages)])
    if body.mcp_servers:
        dropped += ("mcp_servers",)
    choice = body.tool_choice or _ToolChoice("auto")
    forced = reading.required(choice.name, "tool_choice.name") if choice.type == "tool" else None
    reading.check_choice(_MODES[choice.type], forced, tools)
    output = (body.output_config or _OutputConfig()).format or body.output_format
    schema = reading.output_schema(output, "output_config.format")
    subject = (body.metadata or _Metadata()).user_id
    request = Request(
        model=reading.identifier(body.model, "model"),
        messages=messages,
        tools=list(tools.values()),
        tool_choice=_MODES[choice.type],
        forced_tool=forced,
        sampling=body.sampling(body.max_tokens, body.stop_sequences or (), schema),
        parallel_calls=not choice.disable_parallel_tool_use,
        template_kwargs=body.chat_template_kwargs or {},
        overridden=flags.overridden(raw, {"tools.strict": any(tool.strict for tool in body.tools or ())}),
        stream=bool(body.stream),
        subject=reading.identifier(subject or "", "metadata.user_id") or None,
        dropped_tools=dropped,
    )
    return MessagesExchange(request)


def read_earlier(items: list[Any], images: Images, earlier: Earlier) -> Earlier:
    parsed = reading.parse(items, list[_Message])
    return earlier.extended(len(items), _messages(parsed, images), _tools_defined_in(parsed))


def _messages(parsed: list[_Message], images: Images) -> Iterator[Message]:
    for index, message in enumerate(parsed):
        # A system message keeps its place: moving it to the top would rewrite the prompt's prefix.
        yield from _READERS[message.role](message.content, f"messages[{index}].content", images)


def _system(content: _Blocks, param: str, images: Images) -> Iterator[Message]:
    if text := reading.join([_BILLING_LINE.sub("", text, count=1) for text in _texts(content, param, images)]):
        yield Message("system", text)


def _user(content: _Blocks, param: str, images: Images) -> Iterator[Message]:
    if isinstance(content, str):
        yield Message("user", content)
        return
    texts = []
    for index, block in enumerate(content):
        if block.type != "tool_result":
            texts.append(_text(block, param, index, images))
        elif isinstance(block.content, dict):
            raise reading.invalid(f"{param}[{index}].content", "expected a string or an array of blocks")
        else:
            result = reading.join(_texts(block.content or "", f"{param}[{index}].content", images))
            if block.is_error and "error" not in result.lower():
                result = f"Error: {result}"  # chat templates have no such flag, so the text has to say it
            yield Message("tool", result, tool_call_id=block.tool_use_id)
    if texts or not content:
        yield Message("user", reading.join(texts))


def _assistant(content: _Blocks, param: str, images: Images) -> Iterator[Message]:
    if isinstance(content, str):
        yield Message("assistant", content)
        return
    text, reasoning, calls = [], [], []
    for index, block in enumerate(content):
        if block.type == "thinking":
            reasoning.append(block.thinking or "")
        elif block.type == "tool_use":
            name = block.name or reading.required(block.name, f"{param}[{index}].name")
            calls.append(ToolCall(block.id or "", name, reading.arguments_text(block.input or {})))
        elif not _is_provider_only(block.type):
            text.append(_text(block, param, index, images))
    yield Message("assistant", "".join(text), "".join(reasoning), tuple(calls))


_READERS = {"system": _system, "user": _user, "assistant": _assistant}


def _is_provider_only(kind: str) -> bool:
    """Encrypted thinking and calls of hosted tools, which occur in a history that another provider began."""
    return kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result"))


def _texts(content: str | Sequence[_TextBlock], param: str, images: Images) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_text(block, param, index, images) for index, block in enumerate(content)]


def _text(block: _TextBlock, param: str, index: int, images: Images) -> str:
    if block.type == "text":
        return block.text or reading.required(block.text, f"{param}[{index}].text")
    if block.type == "document":
        return _document(block, f"{param}[{index}]", images)
    if block.type == "search_result":
        return _search_result(block, f"{param}[{index}]", images)
    if block.type not in _TOOL_ANNOUNCEMENTS:
        return reading.in_place_of(block.type, f"{param}[{index}]", images)
    name = (block.tool.definition or block.tool).name if block.tool else block.tool_name
    reading.required(name, f"{param}[{index}].tool_name")
    return f"The tool {name} is {_TOOL_ANNOUNCEMENTS[block.type]} available."


def _document(block: _TextBlock, param: str, images: Images) -> str:
    match block.source:
        case _Source(type="text", data=str(data)):
            text = data
        case _Source(type="content", content=content):
            text = reading.text_of(content, f"{param}.source.content", images)
        case _:
            raise reading.unsupported(param, "a PDF or a stored file", "It trains on text only: send a text source")
    return _with_heading(text, {"Title": block.title, "Context": block.context})


def _search_result(block: _TextBlock, param: str, images: Images) -> str:
    if isinstance(block.source, _Source):
        raise reading.invalid(f"{param}.source", "expected a string")
    try:
        parts = msgspec.convert(msgspec.to_builtins(block.content), _Parts)
    except (msgspec.ValidationError, UnicodeEncodeError, RecursionError):
        raise reading.invalid(f"{param}.content", "expected an array of text blocks") from None
    text = reading.text_of(parts, f"{param}.content", images)
    return _with_heading(text, {"Title": block.title, "Source": block.source})


def _with_heading(text: str, heading: dict[str, str | None]) -> str:
    return "".join(f"{label}: {value}\n" for label, value in heading.items() if value) + text


def _tools_defined_in(messages: list[_Message]) -> Iterator[_Tool]:
    for message in messages:
        if not isinstance(message.content, str):
            yield from (block.tool.definition for block in message.content if block.tool and block.tool.definition)


def _tools(offered: list[_Tool]) -> tuple[dict[str, Tool], tuple[str, ...]]:
    """The tools that the client runs, by name, and the types of the hosted tools, which are dropped."""
    if len(offered) > limits.TOOLS:
        raise reading.invalid("tools", f"a request may offer {limits.TOOLS} tools at most")
    tools, dropped = {}, []
    for index, tool in enumerate(offered):
        if tool.type is None or tool.type == "custom":
            name = tool.name or reading.required(tool.name, f"tools[{index}].name")
            tools[name] = reading.function_tool(name, tool.description, tool.input_schema)
        elif definition := client_tool(tool.type):
            name = reading.required(tool.name, f"tools[{index}].name")
            tools[name] = reading.function_tool(name, *definition)
        else:
            dropped.append(reading.identifier(tool.type, "tools"))
    return tools, tuple(dropped)
