"""Writing a request of any protocol as a request for chat completions. Pure."""

from forgeway.settings import UpstreamSettings

from ..conversation import Request
from ..protocols import flags
from ..protocols.reading import unsupported
from .provider import Json


def as_chat_request(request: Request, upstream: UpstreamSettings) -> Json:
    """The body without its `model`. `request` has all its messages. What the client left out stays out."""
    flags.refuse_unsupported(request)
    if request.logprobs:
        raise unsupported("top_logprobs", "an upstream's logprobs in another protocol", "Use chat completions")
    sampling = request.sampling
    body: Json = {
        "messages": [message.to_chat() for message in request.messages],
        upstream.max_tokens_field: sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "seed": sampling.seed,
        "stop": sampling.stop or None,
        "include_stop_str_in_output": sampling.include_stop or None,
        "chat_template_kwargs": request.template_kwargs or None,
    }
    for message in body["messages"]:
        message.pop("withheld_calls", None)
    if request.tools:
        body |= {"tools": request.tools, "tool_choice": _tool_choice(request)}
        if not request.parallel_calls:
            body["parallel_tool_calls"] = False
    if sampling.json_schema == {"type": "object"}:
        body["response_format"] = {"type": "json_object"}
    elif sampling.json_schema is not None:
        named = {"name": "reply", "schema": sampling.json_schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    if request.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return {name: value for name, value in body.items() if value is not None}


def _tool_choice(request: Request) -> Json | str | None:
    if request.forced_tool is not None:
        return {"type": "function", "function": {"name": request.forced_tool}}
    return None if request.tool_choice == "auto" else request.tool_choice
