"""Replies that loop on U+FFFD or on bytes that are no text."""

import pytest
from tokenizers.decoders import DecodeStream

from forgeway.gateway.text.incremental import IncrementalDecoder
from tests.support.model_families import PLAIN, codec_of, parse

LOOPS = {
    "the character": ["ï¿½"],
    "its three bytes": ["ï", "¿", "½"],
    "a leading byte": ["ï"],
    "a continuation byte": ["½"],
}


@pytest.fixture(params=LOOPS)
def looping(request):
    """The codec, its tokenizer, and the ids of a loop that ordinary text comes before and after."""
    codec = codec_of(PLAIN)
    backend = codec._vocabulary._backend
    loop = [backend.token_to_id(piece) for piece in LOOPS[request.param]]
    return codec, backend, [*codec.encode_text("So "), *loop * 500, *codec.encode_text("𓀀 it is")]


@pytest.mark.parametrize("chunk", [1, 3, 50, None])
def test_the_text_of_a_loop_is_exact(looping, chunk):
    codec, _, ids = looping
    assert parse(codec, ids, prompt=[], tools=[], chunk=chunk)[0].content == codec.decode(ids)
    assert "".join(codec.token_texts(ids)) == codec.decode(ids)


def test_a_loop_is_passed_on_as_it_comes_and_so_is_not_decoded_again_and_again(looping):
    _, backend, ids = looping
    stream = DecodeStream(skip_special_tokens=False)
    decoder = IncrementalDecoder(backend, lambda part: stream.step(backend, part))
    silent = "".join("." if decoder.feed([id_]) else "s" for id_ in ids)
    assert max(map(len, silent.split("."))) <= 128


@pytest.mark.parametrize("chunk", [16, 200, None])
def test_a_character_stays_whole_when_chunk_after_chunk_ends_inside_one(chunk):
    codec = codec_of(PLAIN)
    four_bytes = [codec._vocabulary._backend.token_to_id(piece) for piece in "ðĵĢĢ"]
    ids = [*codec.encode_text("a"), *four_bytes * 1100]
    assert parse(codec, ids, prompt=[], tools=[], chunk=chunk)[0].content == "a" + "𓀀" * 1100
