"""Chat completions on any OpenAI-compatible server, for the built-in agent and the judges. Private.

It uses httpx, not an SDK, so that both work in the base install and a process per episode starts quickly.
"""

import json
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from forgeway.errors import ForgewayError

Message = dict[str, Any]

_PAUSES = (0.5, 2.0)
_PASSING = (408, 429, 500, 502, 503, 504, 529)


class EndpointError(ForgewayError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.overflow = status == 400 and any(sign in message for sign in ("context_length", "context length"))


@dataclass(frozen=True, kw_only=True)
class Reply:
    id: str
    message: Message
    text: str
    tool_calls: list[dict[str, Any]]
    tokens: int
    """Of the prompt and the reply together."""
    cut_off: bool


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A model on an OpenAI-compatible server. `base_url` usually ends in `/v1`."""

    base_url: str
    model: str = "policy"
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 600


class Chat:
    """One pool of connections to an endpoint. Threads may share it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        headers = {"content-type": "application/json"}
        if endpoint.api_key:
            headers["authorization"] = f"Bearer {endpoint.api_key}"
        # Loading the certificates takes longer than a call on loopback.
        secure = not endpoint.base_url.startswith("http://")
        self._http = httpx.Client(headers=headers, timeout=endpoint.timeout, verify=secure)

    def close(self) -> None:
        self._http.close()

    def ask(self, messages: list[Message], **fields: Any) -> Reply:
        body = json.dumps({"model": self._endpoint.model, "messages": messages, **fields})
        for pause in _PAUSES:
            try:
                return self._post(body)
            except EndpointError as error:
                if error.status is not None and error.status not in _PASSING:
                    raise
            time.sleep(pause)
        return self._post(body)

    def _post(self, body: str) -> Reply:
        url = f"{self._endpoint.base_url.rstrip('/')}/chat/completions"
        try:
            response = self._http.post(url, content=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise EndpointError(f"{url} did not answer ({error or type(error).__name__}); check the URL") from None
        if response.status_code != 200:
            raise EndpointError(f"{url} answered {response.status_code}: {response.text[:600]}", response.status_code)
        try:
            return _reply(response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise EndpointError(f"{url} did not answer with a chat completion: {response.text[:200]!r}", 200) from None


def _reply(answer: dict[str, Any]) -> Reply:
    choice = answer["choices"][0]
    message = {key: value for key, value in choice["message"].items() if value is not None}
    calls = [
        {"id": call["id"], "name": call["function"]["name"], "arguments": call["function"].get("arguments") or "{}"}
        for call in message.get("tool_calls", ())
    ]
    return Reply(
        id=str(answer.get("id", "")),
        message={"role": "assistant", "content": None} | message,
        text=str(message.get("content", "")),
        tool_calls=calls,
        tokens=int((answer.get("usage") or {}).get("total_tokens") or 0),
        cut_off=choice.get("finish_reason") == "length",
    )
