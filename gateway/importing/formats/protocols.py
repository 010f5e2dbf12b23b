"""Messages and tools that were logged as some provider's API has them.

Invariant: Anthropic's blocks and the items of OpenAI's Responses API are read by the gateway's own readers, so they
give the tokens that they would give in a request.
"""

from typing import Any

from ...conversation import Refusal
from ...protocols import messages as anthropic
from ...protocols import responses
from ..files import BadRecord, parse_if_json
from ..notes import Notes

Chat = dict[str, Any]

_READ_FIELDS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "weight", "is_demo"}
# What other fine-tuning tools set to false on a reply that is context only, where OpenAI has `weight: 0`.
_MASK_FIELDS = ("loss", "train", "training")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thinking_blocks")
_ANTHROPIC_BLOCKS = ("thinking", "tool_use", "tool_result", "document", "search_result")
_RESPONSES_ITEMS = ("reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")


def chat_messages(messages: list[Chat], notes: Notes) -> list[Chat]:
    messages = list(map(_with_weight, messages))
    if any(message.get("object") == "response" or message.get("type") in _RESPONSES_ITEMS for message in messages):
        return _from_responses(messages, notes)
    converted = []
    for index, message in enumerate(messages):
        message = _with_chat_fields(message, notes)
        if any(kind.endswith(_ANTHROPIC_BLOCKS) for kind in _block_types(message)):
            converted += _from_anthropic(message, f"messages[{index}]", notes)
        else:
            converted.append(message)
    return converted


def system_messages(system: Any) -> list[Chat]:
    """A system prompt, as text or as Anthropic's blocks."""
    return _read_anthropic({"role": "system", "content": system}, "system")


def chat_tools(tools: Any) -> Any:
    """Anything that is not a list of tools is returned as it is, for the chat protocol's reader to refuse."""
    tools = parse_if_json(tools)
    return [_chat_tool(parse_if_json(tool)) for tool in tools] if isinstance(tools, list) else tools


def _chat_tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or tool.get("type") not in (None, "function", "custom"):
        return tool
    # Anthropic, ShareGPT and the Responses API do not nest the definition under `function`.
    function = tool.get("function") or tool
    if not isinstance(function, dict):
        return tool
    parameters = parse_if_json(function.get("parameters", function.get("input_schema")))
    if tool.get("type") == "custom" and parameters is None:  # OpenAI's custom tool, which takes free text
        return tool
    return {"type": "function", "function": function | {"parameters": parameters}}


def _with_weight(message: Chat) -> Chat:
    is_masked = any(message.get(name) is False for name in _MASK_FIELDS)
    return message | {"weight": 0} if is_masked and message.get("role") == "assistant" else message


def _with_chat_fields(message: Chat, notes: Notes) -> Chat:
    """The message with its reasoning and its tool calls where the chat protocol has them."""
    reasonings = {name: _reasoning_text(message.get(name)) for name in _REASONING_FIELDS}
    reasoning = next(filter(None, reasonings.values()), "") if message.get("role") == "assistant" else ""
    read = _READ_FIELDS | {name for name, text in reasonings.items() if reasoning and text == reasoning}
    notes.unread_fields.update(f"messages[].{name}" for name, value in message.items() if value and name not in read)
    calls = parse_if_json(message.get("tool_calls") or None)
    if isinstance(calls, list):
        calls = [_chat_call(parse_if_json(call)) for call in calls]
    return message | {"reasoning_content": reasoning, "tool_calls": calls}


def _reasoning_text(value: Any) -> str:
    if isinstance(value, list):  # Anthropic's thinking blocks, as LiteLLM keeps them
        return "".join(_reasoning_text(block.get("thinking")) for block in value if isinstance(block, dict))
    return value if isinstance(value, str) else ""


def _chat_call(call: Any) -> Any:
    if isinstance(call, dict) and not call.get("function") and "name" in call and "arguments" in call:
        return {"id": call.get("id"), "function": call}
    return call


def _block_types(message: Chat) -> list[str]:
    content = message.get("content")
    return [str(block.get("type")) for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def _from_anthropic(message: Chat, where: str, notes: Notes) -> list[Chat]:
    """One message becomes several if it holds tool results."""
    if any(
        kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result")) for kind in _block_types(message)
    ):
        notes.add("encrypted thinking, and the calls and results of tools that the provider hosts, are left out")
    converted = _read_anthropic(message, where)
    if message.get("role") == "assistant":
        # Some logs have blocks in the content, and the chat protocol's fields beside it.
        beside = {name: message[name] for name in ("reasoning_content", "tool_calls", "weight") if name in message}
        return [beside | reply for reply in converted]
    return converted


def _read_anthropic(message: Chat, where: str) -> list[Chat]:
    try:
        request = anthropic.read({"model": "imported", "messages": [message]}).request
    except Refusal as refusal:
        raise BadRecord(refusal.message.replace("messages[0]", where).rstrip(".")) from None
    return [message.to_chat() for message in request.messages]


def _from_responses(messages: list[Chat], notes: Notes) -> list[Chat]:
    items: list[Chat] = []
    for message in messages:
        output = message.get("output")
        # mini-swe-agent logs each whole response in the place of its items.
        items += output if message.get("object") == "response" and isinstance(output, list) else [message]
    request = responses.read({"model": "imported", "input": items}).request
    if request.references:
        raise BadRecord("it has an item_reference, which only its own gateway can look up; log the items whole")
    for item in items:
        kind = item.get("type") or "message"
        if item.get("encrypted_content") or kind not in ("message", *_RESPONSES_ITEMS):
            notes.add("encrypted reasoning, and the calls of tools that the provider hosts, are left out")
        if item.get("weight") == 0:
            notes.add("among Responses items, a reply is learned even if it is marked as context only")
    return [message.to_chat() for message in request.messages]
