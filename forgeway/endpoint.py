"""The one client for chat completions on an OpenAI-compatible server: the agent's, the judges' and the analyst's.

It uses httpx, not an SDK, so that it works in the base install and a process per episode starts quickly.

Invariant: whatever the server or the network does, a call returns a well-formed result or raises `EndpointError`.
"""

import asyncio
import json
import re
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from .errors import ForgewayError
from .up.threads import in_own_thread

Message = dict[str, Any]

_RETRY_PAUSES = (0.5, 2.0)
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504, 529)


class EndpointError(ForgewayError):
    """`status` is the HTTP status, or None if the server did not answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ContextOverflow(EndpointError):
    """The prompt does not fit the model's context."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    id: str
    message: Message
    """As the server wrote it, to be appended to the conversation."""
    text: str
    tool_calls: list[dict[str, str]]
    """Each has `id`, `name`, and `arguments` as JSON text."""
    tokens: int
    """The tokens of the prompt and the reply together."""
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
        # Messages leave out a password in the URL.
        self._shown_url = re.sub("//[^/]*@", "//", endpoint.base_url.rstrip("/"))
        headers = {"content-type": "application/json"}
        if endpoint.api_key:
            headers["authorization"] = f"Bearer {endpoint.api_key}"
        # Loading the certificates takes longer than a call on loopback.
        secure = not endpoint.base_url.startswith("http://")
        self._http = httpx.Client(headers=headers, timeout=endpoint.timeout, verify=secure)

    def close(self) -> None:
        self._http.close()

    def ask(self, messages: list[Message], **fields: Any) -> Reply:
        """`fields` are further fields of the request, such as `tools`."""
        body = json.dumps({"model": self._endpoint.model, "messages": messages, **fields})
        response = self._send_with_retries("POST", "chat/completions", body)
        try:
            return _parse_reply(response.json())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            url = f"{self._shown_url}/chat/completions"
            raise EndpointError(f"{url} did not answer with a chat completion: {response.text[:200]!r}", 200) from None

    async def ask_async(self, messages: list[Message], **fields: Any) -> Reply:
        """`ask` on a daemon thread. With `asyncio.to_thread`, Ctrl-C would have to wait for the model's reply."""
        return await asyncio.wrap_future(in_own_thread(lambda: self.ask(messages, **fields)))

    def models(self) -> list[str]:
        """The names of the server's models. Empty if its answer is not such a list."""
        response = self._send_with_retries("GET", "models", None)
        try:
            return [str(model["id"]) for model in response.json()["data"]]
        except (ValueError, LookupError, TypeError, RecursionError):
            return []

    def _send_with_retries(self, method: str, path: str, body: str | None) -> httpx.Response:
        for pause in _RETRY_PAUSES:
            try:
                return self._send(method, path, body)
            except EndpointError as error:
                if error.status is not None and error.status not in _RETRIED_STATUSES:
                    raise
            time.sleep(pause)
        return self._send(method, path, body)

    def _send(self, method: str, path: str, body: str | None) -> httpx.Response:
        url = f"{self._shown_url}/{path}"
        try:
            response = self._http.request(method, f"{self._endpoint.base_url.rstrip('/')}/{path}", content=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise EndpointError(f"{url} did not answer ({error or type(error).__name__}); check the URL") from None
        if response.status_code == 200:
            return response
        message = f"{url} answered {response.status_code}: {response.text[:600]}"
        # OpenAI and the gateway send the code `context_length_exceeded`. vLLM says it only in words.
        if response.status_code == 400 and re.search("context[_ ]length", message):
            raise ContextOverflow(message, 400)
        raise EndpointError(message, response.status_code)


def _parse_reply(answer: dict[str, Any]) -> Reply:
    choice = answer["choices"][0]
    message = {key: value for key, value in choice["message"].items() if value is not None}
    return Reply(
        id=str(answer.get("id", "")),
        message={"role": "assistant", "content": None} | message,
        text=str(message.get("content", "")),
        tool_calls=[_parse_tool_call(call) for call in message.get("tool_calls", ())],
        tokens=int((answer.get("usage") or {}).get("total_tokens") or 0),
        cut_off=choice.get("finish_reason") == "length",
    )


def _parse_tool_call(call: dict[str, Any]) -> dict[str, str]:
    arguments = call["function"].get("arguments") or "{}"
    if not isinstance(arguments, str):  # some servers send the object itself
        arguments = json.dumps(arguments)
    return {"id": str(call["id"]), "name": str(call["function"]["name"]), "arguments": arguments}
