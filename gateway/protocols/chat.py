"""OpenAI's chat completions: the request, and the response, whole or streamed."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .. import limits
from ..conversation import Delta, Head, Message, Refusal, Reply, Request, Tool, ToolCall
from . import flags, logprobs, reading, sse
from .errors import openai_error
from .reading import NOTHING_EARLIER, Content, Earlier, Images, Mode, Name, Schema


class _FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _FunctionCall
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: Annotated[list[_ToolCall], Meta(max_length=limits.PARTS)] | None = None
    tool_call_id: str | None = None
    name: Any = None
    audio: Any = None
    function_call: Any = None


class _Function(Struct):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class _Tool(Struct):
    type: Name = "function"
    function: _Function | None = None


_Tools = Annotated[list[_Tool], Meta(max_length=limits.TOOLS)]


class _AllowedTools(Struct):
    tools: _Tools
    mode: Mode = "auto"


class _ToolChoice(Struct):
    function: _Function | None = None
    allowed_tools: _AllowedTools | None = None


class _NamedSchema(Struct):
    schema: Schema | None = None


class _ResponseFormat(Struct):
    type: str
    json_schema: _NamedSchema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(reading.Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=limits.MESSAGES)]
    tools: _Tools | None = None
    tool_choice: Mode | _ToolChoice | None = None
    max_tokens: reading.TokenCount | None = None
    max_completion_tokens: reading.TokenCount | None = None
    stop: reading.Stop | reading.Stops | None = None
    response_format: _ResponseFormat | None = None
    stream_options: _StreamOptions | None = None
    user: reading.Subject | None = None
    safety_identifier: reading.Subject | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    modalities: list[str] | None = None
    functions: Any = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: reading.TopLogprobs | None = None
    return_token_ids: bool | None = None
    web_search_options: Any = None


def read(raw: dict[str, Any], images: Images = "refuse", earlier: Earlier = NOTHING_EARLIER) -> "ChatExchange":
    body = reading.parse(raw, _Body)
    if body.n and body.n > 1:
        raise reading.unsupported("n", "more than one choice (n > 1)", "Send one request for each sample")
    if set(body.modalities or ()) - {"text"}:
        raise reading.unsupported("modalities", "audio or image output", "Ask for text only")
    if body.functions:
        raise reading.unsupported("functions", "the deprecated function calling", "Use tools")
    tools, dropped = _tools(body.tools or [], "tools")
    if body.web_search_options is not None:
        dropped += ("web_search",)
    mode, forced, tools = _tool_choice(body.tool_choice, tools)
    reading.check_choice(mode, forced, tools)
    schema = None
    if output := body.response_format:
        wrapped = output.json_schema or _NamedSchema()
        schema = reading.output_schema(reading.OutputFormat(output.type, wrapped.schema), "response_format")
    stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
    strict = any(tool.function and tool.function.strict for tool in body.tools or ())
    named = any(map(_is_named, (*earlier.notable, *body.messages)))
    request = Request(
        model=reading.identifier(body.model, "model"),
        messages=earlier.messages + _messages(body.messages, images),
        tools=list(tools.values()),
        tool_choice=mode,
        forced_tool=forced,
        sampling=body.sampling(body.max_completion_tokens or body.max_tokens, stop, schema),
        parallel_calls=body.parallel_tool_calls is not False,
        logprobs=bool(body.logprobs or body.top_logprobs),
        top_logprobs=body.top_logprobs or 0,
        template_kwargs=body.chat_template_kwargs or {},
        overridden=flags.overridden(
            raw, {"tools.strict": strict, "messages.name": named}, followed=("top_logprobs", "return_token_ids")
        ),
        stream=bool(body.stream),
        subject=reading.identifier(body.safety_identifier or body.user or "", "user") or None,
        dropped_tools=dropped,
    )
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    return ChatExchange(request, include_usage=include_usage, include_ids=bool(body.return_token_ids))


def read_earlier(items: list[Any], images: Images, earlier: Earlier) -> Earlier:
    parsed = reading.parse(items, list[_Message])
    return earlier.extended(len(items), _messages(parsed, images), filter(_is_named, parsed))


def _is_named(message: _Message) -> bool:
    """A tool's result often carries the name of its tool, which the model knows from the call."""
    return bool(message.name) and message.role != "tool"


def _messages(parsed: list[_Message], images: Images) -> list[Message]:
    return [_message(message, index, images) for index, message in enumerate(parsed)]


def _message(message: _Message, index: int, images: Images) -> Message:
    role, content = message.role, message.content
    if not isinstance(content, str):
        content = reading.text_of(content, f"messages[{index}].content", images, sampled=role == "assistant")
    if role == "tool":
        return Message(role, content, tool_call_id=message.tool_call_id)
    if role != "assistant":
        return Message(reading.PROMPT_ROLES[role], content)
    if message.audio:
        raise reading.not_text(f"messages[{index}].audio", "audio")
    if message.function_call:
        param = f"messages[{index}].function_call"
        raise reading.unsupported(param, "the deprecated function_call", "Write it as tool_calls")
    reasoning = message.reasoning_content or message.reasoning
    if not isinstance(reasoning, str):
        reasoning = ""  # other providers put objects under these two names
    calls = [
        ToolCall(call.id or "", call.function.name, reading.arguments_text(call.function.arguments))
        for call in message.tool_calls or ()
    ]
    return Message(role, content, reasoning, tuple(calls))


def _tools(offered: list[_Tool], param: str) -> tuple[dict[str, Tool], tuple[str, ...]]:
    """The function tools by name, and the types of the hosted tools (such as web search), which are dropped."""
    tools, dropped = {}, []
    for index, tool in enumerate(offered):
        if tool.type == "function":
            function = tool.function or reading.required(tool.function, f"{param}[{index}].function")
            tools[function.name] = reading.function_tool(function.name, function.description, function.parameters)
        elif tool.type == "custom":
            raise reading.unsupported(f"{param}[{index}]", "custom tools in chat completions", "Use the Responses API")
        else:
            dropped.append(reading.identifier(tool.type, param))
    return tools, tuple(dropped)


def _tool_choice(choice: Mode | _ToolChoice | None, tools: dict[str, Tool]) -> tuple[Mode, str | None, dict[str, Tool]]:
    """The mode, the forced tool if there is one, and the tools that the choice allows."""
    if not isinstance(choice, _ToolChoice):
        return choice or "auto", None, tools
    if choice.allowed_tools:
        allowed, _ = _tools(choice.allowed_tools.tools, "tool_choice.allowed_tools.tools")
        return choice.allowed_tools.mode, None, {name: tool for name, tool in tools.items() if name in allowed}
    return "required", reading.required(choice.function, "tool_choice.function").name, tools


class ChatExchange:
    def __init__(self, request: Request, *, include_usage: bool, include_ids: bool = False) -> None:
        self.request = request
        self._include_usage = include_usage
        self._include_ids = include_ids
        self._envelope: dict[str, Any] = {}

    def body(self, reply: Reply) -> dict[str, Any]:
        message = reply.message.to_chat()
        message.pop("withheld_calls", None)
        if reply.message.reasoning:
            message |= _reasoning(reply.message.reasoning)
        choice = {"index": 0, "message": message, "logprobs": _logprobs(reply), "finish_reason": reply.finish_reason}
        body = {**_envelope(reply.head, "chat.completion"), "choices": [choice], "usage": _usage(reply)}
        if self._include_ids:
            choice["token_ids"], body["prompt_token_ids"] = list(reply.completion_ids), list(reply.head.prompt_ids)
        return body

    def open(self, head: Head) -> bytes:
        self._envelope = _envelope(head, "chat.completion.chunk")
        choice = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        ids = {"prompt_token_ids": list(head.prompt_ids)} if self._include_ids else {}
        return sse.data({**self._envelope, "choices": [choice], **ids})

    def delta(self, delta: Delta) -> bytes:
        return self._chunk({"content": delta.text} if delta.kind == "text" else _reasoning(delta.text))

    def heartbeat(self) -> bytes:
        return sse.COMMENT

    def close(self, reply: Reply) -> bytes:
        calls = reply.message.to_chat().get("tool_calls", ())
        events = [self._chunk({"tool_calls": [{"index": index, **call}]}) for index, call in enumerate(calls)]
        if reply.logprobs is not None:
            events.append(self._chunk({}, logprobs=_logprobs(reply)))
        if self._include_ids:
            events.append(self._chunk({}, token_ids=list(reply.completion_ids)))
        events.append(self._chunk({}, reply.finish_reason))
        if self._include_usage:
            events.append(sse.data({**self._envelope, "choices": [], "usage": _usage(reply)}))
        return b"".join([*events, b"data: [DONE]\n\n"])

    def fail(self, refusal: Refusal) -> bytes:
        return sse.data(openai_error(refusal))

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None, **fields: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason, **fields}
        return sse.data({**self._envelope, "choices": [choice]})


def _envelope(head: Head, kind: str) -> dict[str, Any]:
    return {"id": head.id, "object": kind, "created": head.created, "model": head.model}


def _reasoning(text: str) -> dict[str, str]:
    # Some clients read one name and some the other. None of them shows the text twice, or sends it back twice.
    return {"reasoning_content": text, "reasoning": text}


def _logprobs(reply: Reply) -> dict[str, Any] | None:
    if reply.logprobs is None:
        return None
    return {"content": logprobs.entries(reply.logprobs), "refusal": None}


def _usage(reply: Reply) -> dict[str, Any]:
    return {
        "prompt_tokens": reply.head.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.head.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }
