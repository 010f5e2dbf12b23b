"""Answering `POST /v1/completions` and `POST /inference/v1/generate` in vLLM's shapes, whole or as a stream."""

import asyncio
import base64
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

import numpy as np
import orjson
from fastapi import Request as HttpRequest
from fastapi.responses import Response, StreamingResponse

from forgeway.mixture.npy import write_routes

from .core import Engine
from .request import Completion, Generate, Output, Request, TokenLogprob

_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


def error_response(status: int, message: str) -> Response:
    return _json(_error(status, message), status)


async def complete(engine: Engine, params: Completion, http: HttpRequest) -> Response:
    request = engine.prepare(params)
    head = _head(engine, params)
    if params.stream:
        return StreamingResponse(_stream(engine, request, head), media_type="text/event-stream")

    # The body has been read, so the next message from the client can only be that it has left.
    reply, left = asyncio.create_task(_collect(engine, request)), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([reply, left], return_when=asyncio.FIRST_COMPLETED)
    finally:
        left.cancel()
        abandoned = reply.cancel()
    if abandoned:
        return Response(status_code=HTTPStatus.REQUEST_TIMEOUT)
    outputs = reply.result()
    if outputs[-1].finish_reason == "error":
        return error_response(500, outputs[-1].error)
    body = _body(engine, request, outputs, first=True)
    if params.prompt_logprobs is not None:
        holder = body if isinstance(params, Generate) else body["choices"][0]
        holder["prompt_logprobs"] = [None, *(_ranked(engine, score) for score in request.prompt_scores)]
    return _json(head | body | {"usage": _usage(request, sum(bool(o.score) for o in outputs))})


def _head(engine: Engine, params: Completion) -> dict[str, Any]:
    if isinstance(params, Generate):
        return {"request_id": f"generate-tokens-{uuid.uuid4().hex}"}
    return {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": params.model or engine.name,
    }


async def _collect(engine: Engine, request: Request) -> list[Output]:
    return [output async for output in engine.generate(request)]


async def _stream(engine: Engine, request: Request, head: dict[str, Any]) -> AsyncIterator[bytes]:
    sent = 0
    async with aclosing(engine.generate(request)) as outputs:
        async for output in outputs:
            if output.finish_reason == "error":
                yield _event(_error(500, output.error))
            else:
                yield _event(head | _body(engine, request, [output], first=not sent))
            sent += bool(output.score)
    if request.params.stream_options.include_usage:
        yield _event(head | {"choices": [], "usage": _usage(request, sent)})
    yield b"data: [DONE]\n\n"


def _body(engine: Engine, request: Request, outputs: Sequence[Output], *, first: bool) -> dict[str, Any]:
    """A whole reply, or one event of a stream."""
    prompt = request.tokens[: request.prompt_length] if request.params.return_token_ids and first else None
    ending = {"index": 0, "finish_reason": outputs[-1].finish_reason, "stop_reason": outputs[-1].stop_reason}
    if request.routes and outputs[-1].finish_reason in ("stop", "length"):
        ending["routed_experts"] = base64.b64encode(write_routes(np.concatenate(request.routes))).decode()
    if isinstance(request.params, Generate):
        return {"choices": [ending | _generate_choice(request, outputs)], "prompt_token_ids": prompt}
    return {"choices": [ending | _completion_choice(engine, request, outputs) | {"prompt_token_ids": prompt}]}


def _generate_choice(request: Request, outputs: Sequence[Output]) -> dict[str, Any]:
    scores = [output.score for output in outputs if output.score]
    top = request.params.logprobs
    return {
        "token_ids": [score.token for score in scores],
        "logprobs": None if top is None else {"content": [_with_candidates(score, top) for score in scores]},
        "weight_versions": _label_spans(request) if outputs[-1].finish_reason else None,
    }


def _with_candidates(score: TokenLogprob, top: int) -> dict[str, Any]:
    """As in vLLM, the sampled token comes first, and counts as one of the `top`."""
    logprobs = {score.token: score.logprob} | score.top
    candidates = [{"token_id": token, "logprob": logprob} for token, logprob in logprobs.items()]
    return candidates[0] | {"top_logprobs": candidates[: max(top, 1)]}


def _label_spans(request: Request) -> list[dict[str, Any]]:
    spans, start = [], 0
    for label, tokens in request.label_counts:
        spans.append({"version": label, "start": start, "end": start + tokens})
        start += tokens
    return spans


def _completion_choice(engine: Engine, request: Request, outputs: Sequence[Output]) -> dict[str, Any]:
    params = request.params
    scores = [output.score for output in outputs if output.score]

    def name(token: int) -> str:
        return f"token_id:{token}" if params.return_tokens_as_token_ids else str(engine.tokenizer.decode([token]))

    logprobs = None
    if params.logprobs is not None:
        logprobs = {
            "tokens": [name(score.token) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [
                {name(token): logprob for token, logprob in ({score.token: score.logprob} | score.top).items()}
                for score in scores
            ],
        }
    return {
        "text": "".join(output.text for output in outputs),
        "logprobs": logprobs,
        "token_ids": [score.token for score in scores] if params.return_token_ids else None,
    }


def _ranked(engine: Engine, score: TokenLogprob) -> dict[str, dict[str, Any]]:
    ranked = [(token, logprob, rank) for rank, (token, logprob) in enumerate(score.top.items(), 1)]
    return {
        str(token): {"logprob": logprob, "rank": rank, "decoded_token": engine.tokenizer.decode([token])}
        for token, logprob, rank in [(score.token, score.logprob, score.rank), *ranked]
    }


def _usage(request: Request, sampled: int) -> dict[str, Any]:
    return {
        "prompt_tokens": request.prompt_length,
        "completion_tokens": sampled,
        "total_tokens": request.prompt_length + sampled,
        "prompt_tokens_details": {"cached_tokens": request.cached_tokens or 0},
    }


def _error(status: int, message: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": _ERROR_TYPES[status], "param": None, "code": status}}


def _json(body: dict[str, Any], status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, media_type="application/json")


def _event(body: dict[str, Any]) -> bytes:
    return b"data: " + orjson.dumps(body) + b"\n\n"
