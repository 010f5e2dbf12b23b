"""Reads a Responses request.

The protocol has a flat list of items, in which one reply may be several: its reasoning, its text and each of its calls.
They are joined into one assistant message again, so that it can be matched with the reply that the model sampled.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from ... import limits
from ...conversation import Message, Reference, Request, Tool, ToolCall
from .. import flags, reading
from ..reading import NOTHING_EARLIER, Content, Earlier, Images, Mode, Name
from . import client_tools, item_ids
from .client_tools import CLIENT_TOOLS, OutputPart
from .reply import ResponsesExchange
from .tools import OfferedTools, Toolbox, flat_name

# Calls of hosted tools, in a history that another provider began. They are dropped, as the tools themselves are.
_HOSTED_ITEMS = frozenset(
    {"web_search_call", "file_search_call", "code_interpreter_call", "tool_search_call", "mcp_call", "mcp_list_tools"}
)
_OUTPUT_ITEMS = frozenset(f"{tool}_call_output" for tool in ("function", "custom_tool", *CLIENT_TOOLS))
_ENDS_TURN = _OUTPUT_ITEMS.union(reading.PROMPT_ROLES)
_DEFINES_TOOLS = frozenset({"additional_tools", "tool_search_output"})
_SERVER_STATE = {
    "background": ("background responses", "Stream the response instead"),
    "conversation": ("stored conversations", "Send the history in input, or use previous_response_id"),
    "prompt": ("stored prompts", "Send the text in instructions"),
}


class _Item(Struct):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    action: dict[str, Any] | None = None
    operation: dict[str, Any] | None = None
    status: str | None = None
    output: str | Annotated[list[OutputPart], Meta(max_length=limits.PARTS)] | dict[str, Any] | None = None
    tools: OfferedTools | None = None


class _ToolName(Struct):
    type: str
    name: Name | None = None
    namespace: Name | None = None


class _ToolChoice(_ToolName):
    mode: Mode = "auto"
    tools: Annotated[list[_ToolName], Meta(max_length=limits.TOOLS)] = field(default_factory=list)


class _TextOptions(Struct):
    format: reading.OutputFormat | None = None


class _Body(reading.Body, kw_only=True):
    input: str | Annotated[list[_Item], Meta(max_length=limits.MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: Name | None = None
    tools: OfferedTools | None = None
    tool_choice: Mode | _ToolChoice | None = None
    max_output_tokens: reading.TokenCount | None = None
    text: _TextOptions | None = None
    user: reading.Subject | None = None
    safety_identifier: reading.Subject | None = None
    parallel_tool_calls: bool | None = None
    include: list[str] | None = None
    top_logprobs: reading.TopLogprobs | None = None


def read(raw: dict[str, Any], images: Images = "refuse", earlier: Earlier = NOTHING_EARLIER) -> ResponsesExchange:
    body = reading.parse(raw, _Body)
    for name, (what, fix) in _SERVER_STATE.items():
        if raw.get(name):
            raise reading.unsupported(name, what, fix)
    toolbox = Toolbox()
    toolbox.add(body.tools or [], "tools")
    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input or []
    messages, references = _read_items([*earlier.notable, *items], toolbox, images, len(earlier.messages))
    messages, references = earlier.messages + messages, earlier.references + references
    if not (messages or body.previous_response_id or body.instructions):
        raise reading.invalid("input", "there is no message to answer")
    mode, forced, tools = _tool_choice(body.tool_choice, toolbox.functions)
    reading.check_choice(mode, forced, tools)
    schema = reading.output_schema((body.text or _TextOptions()).format, "text.format")
    request = Request(
        model=reading.identifier(body.model, "model"),
        messages=messages,
        tools=list(tools.values()),
        tool_choice=mode,
        forced_tool=forced,
        sampling=body.sampling(body.max_output_tokens, (), schema),
        parallel_calls=body.parallel_tool_calls is not False,
        logprobs="message.output_text.logprobs" in (body.include or ()) or bool(body.top_logprobs),
        top_logprobs=body.top_logprobs or 0,
        template_kwargs=body.chat_template_kwargs or {},
        overridden=flags.overridden(raw, {"tools.strict": toolbox.any_strict}, followed=("top_logprobs",)),
        references=tuple(references),
        stream=bool(body.stream),
        subject=reading.identifier(body.safety_identifier or body.user or "", "user") or None,
        previous_id=reading.identifier(body.previous_response_id or "", "previous_response_id") or None,
        instructions=body.instructions or None,
        dropped_tools=tuple(toolbox.dropped),
    )
    return ResponsesExchange(request, toolbox)


def read_earlier(items: list[Any], images: Images, earlier: Earlier) -> Earlier:
    parsed = reading.parse(items, list[_Item])
    # A later item may belong to the same reply as the last ones.
    while parsed and _kind(parsed[-1], "input") not in _ENDS_TURN:
        parsed.pop()
    messages, references = _read_items(parsed, Toolbox(), images, len(earlier.messages))
    return earlier.extended(len(parsed), messages, (item for item in parsed if item.type in _DEFINES_TOOLS), references)


class _History:
    """The messages so far. The items of one reply come one after another, and are collected until `end_turn`."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.references: list[Reference] = []
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[ToolCall] = []

    def end_turn(self) -> None:
        if self.text or self.reasoning or self.calls:
            self.messages.append(Message("assistant", "".join(self.text), "".join(self.reasoning), tuple(self.calls)))
            self.text, self.reasoning, self.calls = [], [], []

    def add(self, message: Message) -> None:
        self.end_turn()
        self.messages.append(message)

    def refer_to(self, item_id: str, param: str) -> None:
        """Leave room in the turn for an item that the gateway will fill in."""
        reference = item_ids.reference(item_id, len(self.messages), param)
        last = self.references[-1] if self.references else None
        if last and last.at == reference.at and last.call_id != reference.call_id:  # it belongs to the next reply
            self.end_turn()
            reference = replace(reference, at=len(self.messages))
        self.references.append(reference)
        if reference.tool_call_id is not None:
            self.calls.append(ToolCall(reference.tool_call_id, "", ""))
        elif reference.part == "content":
            self.text.append("")
        else:
            self.reasoning.append("")


def _read_items(
    items: list[_Item], toolbox: Toolbox, images: Images, first_at: int
) -> tuple[list[Message], list[Reference]]:
    """The items as the messages from `first_at` on. Some define tools instead, and those are added to `toolbox`."""
    history, previous = _History(), None
    for index, item in enumerate(items):
        param = f"input[{index}]"
        kind = _kind(item, param)
        match kind:
            case "assistant":
                if previous == "assistant":  # one reply never holds two messages in a row
                    history.end_turn()
                history.text.append(reading.text_of(item.content, f"{param}.content", images, sampled=True))
            case "reasoning":
                history.reasoning.append(reading.text_of(item.content or item.summary, f"{param}.content", images))
            case "function_call" | "custom_tool_call":
                history.calls.append(_call(item, param))
            case "shell_call" | "local_shell_call" | "apply_patch_call":
                tool = CLIENT_TOOLS[kind.removesuffix("_call")]
                history.calls.append(tool.read_call(item.call_id or "", item.action or item.operation or {}))
            case "item_reference":
                history.refer_to(reading.required(item.id, f"{param}.id"), param)
            case "user" | "system" | "developer":
                text = reading.text_of(item.content, f"{param}.content", images)
                history.add(Message(reading.PROMPT_ROLES[kind], text))
            case _ if kind in _OUTPUT_ITEMS:
                history.add(_result(item, f"{param}.output", images))
            case _ if kind in _DEFINES_TOOLS:
                toolbox.add(item.tools or [], f"{param}.tools")
            case _ if kind not in _HOSTED_ITEMS:
                fix = "Send messages, reasoning, and the calls of tools that the client runs, with their outputs"
                raise reading.unsupported(param, f"items of type {kind[:64]!r}", fix)
        previous = kind
    # Reasoning alone at the end is what a client kept of a broken stream. It is retrying, so this is not a prefill.
    if history.text or history.calls:
        history.end_turn()
    references = (reference for reference in history.references if reference.at < len(history.messages))
    return history.messages, [replace(reference, at=first_at + reference.at) for reference in references]


def _kind(item: _Item, param: str) -> str:
    """The item's type or, for a message, its role. Both a message and a reference may leave out their type."""
    if item.type is None and item.role is None and item.id is not None:
        return "item_reference"
    if item.type and item.type != "message":
        return item.type
    return reading.required(item.role, f"{param}.role")


def _result(item: _Item, param: str, images: Images) -> Message:
    if isinstance(item.output, dict):
        raise reading.invalid(param, "expected a string or an array of parts")
    if item.type == "shell_call_output" and isinstance(item.output, list):
        text = client_tools.shell_output(item.output)
    else:
        text = reading.text_of(item.output, param, images)
    if item.type == "apply_patch_call_output":
        text = client_tools.patch_output(item.status, text)
    # The protocol gives the output of `local_shell` its call's id as `id`, though clients also send `call_id`.
    call_id = item.call_id or (item.id if item.type == "local_shell_call_output" else None)
    return Message("tool", text, tool_call_id=call_id)


def _call(item: _Item, param: str) -> ToolCall:
    name = flat_name(item.namespace, reading.required(item.name, f"{param}.name"))
    # The model sees a custom tool as a function whose one parameter is `input`.
    arguments = {"input": item.input or ""} if item.type == "custom_tool_call" else item.arguments
    return ToolCall(item.call_id or "", name, reading.arguments_text(arguments))


def _tool_choice(choice: Mode | _ToolChoice | None, tools: dict[str, Tool]) -> tuple[Mode, str | None, dict[str, Tool]]:
    """The mode, the forced tool if there is one, and the tools that the choice allows."""
    if not isinstance(choice, _ToolChoice):
        return choice or "auto", None, tools
    if choice.type == "allowed_tools":
        allowed = {flat_name(tool.namespace, tool.name) for tool in choice.tools if tool.name}
        allowed |= {tool.type for tool in choice.tools if tool.type in CLIENT_TOOLS}
        return choice.mode, None, {name: tool for name, tool in tools.items() if name in allowed}
    if choice.type in CLIENT_TOOLS:
        return "required", choice.type, tools
    if choice.type in ("function", "custom"):
        return "required", flat_name(choice.namespace, reading.required(choice.name, "tool_choice.name")), tools
    raise reading.unsupported("tool_choice", f"the hosted tool {choice.type[:64]!r}", "Choose a function tool")
