"""Calls of the byte model under small JSON schemas, whose masks can be worked out by hand."""

import json

from forgeway.types import Call, Episode, Group

PROMPT = [5, 6, 7, 8]
REPLIES = [
    (["cat", "car", "dog"], '"cat"', 1.0),
    (["cat", "cow", "ox"], '"cat"', 1.0),
    (None, '"cat"', 1.0),
    (["cat", "car", "dog"], '"cat"', 0.5),
    (["cat", "car", "dog"], '"dog"', 1.0),
]
"""The words that each schema allows, the reply and its temperature. The first four have the same tokens."""


def encode(tokenizer, text):
    return [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]


def schema_call(tokenizer, name, words, text, temperature=1.0, logprobs=None):
    ids = encode(tokenizer, text)
    return Call(
        id=name,
        new_ids=PROMPT,
        completion_ids=ids,
        logprobs=[-1.0] * len(ids) if logprobs is None else logprobs.tolist(),
        temperature=temperature,
        json_schema=words and json.dumps({"enum": words}),
    )


def schema_group(tokenizer, logprobs=None):
    """An episode for each of `REPLIES`. A call's id is its index there."""
    episodes = []
    for index, reply in enumerate(REPLIES):
        call = schema_call(tokenizer, str(index), *reply, logprobs and logprobs[index])
        episodes.append(Episode(id=f"episode-{index}", reward=index, calls=[call]))
    return Group(id="under-schemas", episodes=episodes)
