"""An ordinary agent on the `openai` SDK. It knows nothing of Forgeway."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam

STOCK: ChatCompletionFunctionToolParam = {
    "type": "function",
    "function": {
        "name": "stock",
        "parameters": {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]},
    },
}
INSTRUCTIONS: list[ChatCompletionMessageParam] = [
    {"role": "system", "content": "Look the item up with the stock tool, then answer with the count only."},
    {"role": "user", "content": 'How many "pens" are there?'},
    {
        "role": "assistant",
        "tool_calls": [{"id": "a", "type": "function", "function": {"name": "stock", "arguments": '{"item": "pens"}'}}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "shelf 52, count 17, price 30, sold 64"},
    {"role": "assistant", "content": "17"},
]


@dataclass
class Attempt:
    looked_up: str | None = None
    answer: str = ""
    turns: list[tuple[str, str]] = field(default_factory=list)
    """Who said what."""


async def answer(client: AsyncOpenAI, question: str, stock: Callable[[str], str]) -> Attempt:
    attempt = Attempt(turns=[("user", question)])
    messages: list[ChatCompletionMessageParam] = [*INSTRUCTIONS, {"role": "user", "content": question}]
    first = await client.chat.completions.create(model="policy", messages=messages, tools=[STOCK], max_tokens=32)
    reply = first.choices[0].message
    if reply.content:
        attempt.turns.append(("model", reply.content))
    calls = [call for call in reply.tool_calls or () if call.type == "function"]
    if not calls:
        return attempt

    messages.append(reply.to_dict())  # type: ignore[arg-type]
    for call in calls:
        attempt.looked_up = _item(call.function.arguments) if call.function.name == "stock" else None
        result = "bad call" if attempt.looked_up is None else stock(attempt.looked_up)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        attempt.turns += [("model", f"calls {call.function.name}({call.function.arguments})"), ("tool", result)]
    second = await client.chat.completions.create(model="policy", messages=messages, tools=[STOCK], max_tokens=5)
    attempt.answer = second.choices[0].message.content or ""
    attempt.turns.append(("model", attempt.answer))
    return attempt


def _item(arguments: str) -> str | None:
    try:
        item = json.loads(arguments)["item"]
    except (ValueError, KeyError, TypeError):
        return None
    return item if isinstance(item, str) else None
