"""What real scaffolds send, under the real chat template of each model family."""

import pytest

from forgeway.gateway.conversation import Message
from forgeway.gateway.protocols import PROTOCOLS
from tests.support.model_families import FAMILIES, codec_of
from tests.support.recordings import RECORDINGS, protocol_of

READERS = {protocol.name: protocol.read for protocol in PROTOCOLS}


def lost(messages, text):
    return [message.content for message in messages if message.role != "assistant" and not shown(message, text)]


def shown(message, text):
    """Some templates write a tool's result as a JSON string, so only its last word is looked for."""
    return not message.content.strip() or message.content.split()[-1] in text


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_every_recorded_history_renders_whole_and_extends_its_last_reply(family):
    codec, faults = codec_of(family), []
    for name, recording in RECORDINGS.items():
        request = READERS[protocol_of(recording)](recording["calls"][-1]["body"]).request
        messages = [Message("system", request.instructions)] * bool(request.instructions) + request.messages
        faults += [(name, "lost", text) for text in lost(messages, codec.decode(codec.encode(messages, request.tools)))]
        for at in [at for at, message in enumerate(messages) if message.role == "assistant"][-1:]:
            ids = codec.extend(messages, request.tools, reply_at=at, reply_ids=[100, codec.stop_ids[0]])
            if ids is None or lost(messages[at:], codec.decode(ids)):
                faults.append((name, "not extended"))
    assert faults == []
