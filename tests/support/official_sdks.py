"""Sends a raw body through a protocol's official SDK, with strict validation, and says what the SDK made of it."""

import json
from dataclasses import dataclass, field

import anthropic
import openai


@dataclass
class Seen:
    id: str
    finish: str
    usage: tuple[int, int]
    echo: list[dict]
    """What a client appends to its history."""
    reasoning: str = ""
    text: str = ""
    calls: list[tuple[str, str, str]] = field(default_factory=list)
    """The id, name and arguments of each."""


class Sdks:
    def __init__(self, root, api_key="unused", **options):
        options |= {"api_key": api_key, "max_retries": 0, "timeout": 60, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{root}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=root, **options)

    def send(self, protocol, body):
        return getattr(self, protocol)(body)

    def chat(self, body):
        api, request = self.openai.chat.completions, {"model": "", "messages": [], "extra_body": body}
        if body.get("stream"):
            with api.stream(**request) as stream:
                completion = stream.until_done().current_completion_snapshot
        else:
            completion = api.create(**request)
        choice, usage = completion.choices[0], completion.usage
        message = choice.message
        return Seen(
            completion.id,
            choice.finish_reason,
            usage and (usage.prompt_tokens, usage.completion_tokens),
            [message.model_dump()],
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()],
        )

    def responses(self, body):
        api, request = self.openai.responses, {"model": "", "input": "", "extra_body": body}
        if body.get("stream"):
            with api.stream(**request) as stream:
                events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            response = events[-1].response
            streamed = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            assert streamed == response.output_text
        else:
            response = api.create(**request)
        usage, items = response.usage, [item.model_dump(warnings=False) for item in response.output]
        return Seen(
            response.id,
            response.status,
            (usage.input_tokens, usage.output_tokens),
            items,
            "".join(item["content"][0]["text"] for item in items if item["type"] == "reasoning"),
            response.output_text,
            [(i["call_id"], i["name"], i.get("arguments", i.get("input"))) for i in items if "call_id" in i],
        )

    def messages(self, body):
        api, request = self.anthropic.messages, {"model": "", "messages": [], "max_tokens": 4096, "extra_body": body}
        if body.get("stream"):
            with api.stream(**request) as stream:
                message = stream.get_final_message()
        else:
            message = api.create(**request)
        blocks = [block.model_dump(warnings=False) for block in message.content]
        return Seen(
            message.id,
            message.stop_reason,
            (message.usage.input_tokens, message.usage.output_tokens),
            [{"role": "assistant", "content": blocks}],
            "".join(block.get("thinking", "") for block in blocks),
            "".join(block.get("text", "") for block in blocks),
            [(block["id"], block["name"], json.dumps(block["input"])) for block in blocks if "input" in block],
        )


def body_of(protocol, history, **fields):
    return {"model": "policy", "input" if protocol == "responses" else "messages": history, **fields}
