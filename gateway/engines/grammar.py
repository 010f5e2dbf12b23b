"""Whether an engine's grammar for JSON schemas is the one that the trainer rebuilds.

An engine is probed only when a call under a schema comes for it: reading a vocabulary takes llguidance a second, and an
experiment that uses no schema should hear nothing about them.
"""

import asyncio
from dataclasses import dataclass, field

import numpy as np

from forgeway import jsontext
from forgeway.hub.grammar import allowed_tokens, with_options

from .client import COMPLETIONS, BadResponse, EngineClient
from .completions import Chunk, ChunkReader
from .probes import probe_request

# Backends differ in the white space that they allow, in how forced text may be split into tokens, and in whether other
# properties may follow. The probe stops at the comma before one: few enough tokens are allowed until then to see them.
_SCHEMA = with_options({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]})
_TOP = 5
_MASKED_LOGPROB = -9000.0
_FIX = "start it as `forgeway engine --print-vllm-command` prints, which chooses vLLM's guidance backend"


@dataclass
class GrammarVerdict:
    """What a gateway knows about one run of an engine."""

    is_known: bool = False
    problem: str | None = None
    """In words that complete "engine URL …"."""
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def probe(self, client: EngineClient, served_name: str, model: str, prompt: list[int]) -> None:
        """Calls that come together share one probe. An outage raises `EngineError`, and leaves the verdict open."""
        async with self._lock:
            if not self.is_known:
                self.problem = await _find_problem(client, served_name, model, prompt)
                self.is_known = True


async def _find_problem(client: EngineClient, served_name: str, model: str, prompt: list[int]) -> str | None:
    values = {"max_tokens": 16, "stop": [","], "logprobs": _TOP, "return_tokens_as_token_ids": True}
    body = probe_request(served_name, prompt, structured_outputs={"json": _SCHEMA}, **values)
    reader = ChunkReader(len(prompt), lambda _: [], top=True)
    try:
        reader.read(await client.post(COMPLETIONS, body, seconds=120))
        reply = reader.end()
    except BadResponse as error:
        if error.status in (404, 503):  # It is between versions, which says nothing about its grammar.
            raise
        return f"could not be probed under one: it {error}; {_FIX}"
    try:
        agrees = await asyncio.to_thread(_agrees, model, reply)
    except ValueError as error:
        return f"has a tokenizer that llguidance cannot read ({error})"
    return None if agrees else f"allows other tokens than the trainer's grammar does; {_FIX}"


def _agrees(model: str, reply: Chunk) -> bool:
    """Whether at each position the engine's likeliest tokens are allowed ones, and as many as there should be."""
    if not reply.ids or len(reply.top_logprobs) != len(reply.ids):
        return False
    for mask, top in zip(allowed_tokens(model, jsontext.jsonb(_SCHEMA), [reply.ids]), reply.top_logprobs, strict=True):
        ours = set(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0].tolist())
        theirs = {token for token, logprob in top.items() if logprob > _MASKED_LOGPROB}
        if not (theirs <= ours and len(theirs) >= min(len(ours), _TOP)):
            return False
    return True
