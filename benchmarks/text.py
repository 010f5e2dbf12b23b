"""CPU time of turning messages into ids and ids into replies, beside transformers' own `apply_chat_template`.

python -m benchmarks.text
"""

import argparse
import itertools
import time
from contextlib import suppress

from forgeway.gateway.conversation import Message, Refusal
from tests.support import model_families as families

FAMILIES = [families.PLAIN, families.QWEN3, families.QWEN3_CODER, families.GLM, families.GPT_OSS]
PARAMETERS = {name: {"type": "string", "description": "An id."} for name in "abc"}
TOOLS = [families.tool(f"tool_{n}", "Look a record up. " * 4, **PARAMETERS) for n in range(14)]
SYSTEM = Message("system", " ".join(f"Rule {n}: confirm the booking before you change it." for n in range(110)))
fresh = itertools.count()


def words(count):
    """Text that no cache has seen."""
    return f"{next(fresh)} " + "The flight leaves at nine. " * (count // 6)


def turn():
    calls = (families.call("tool_0", "c", a=words(6)),)
    return [Message("assistant", tool_calls=calls), Message("tool", words(150), tool_call_id="c")]


def milliseconds(work, repeats):
    start = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - start) / repeats * 1000


def measure(family, repeats):
    codec = families.codec_of(family)
    history = [SYSTEM, Message("user", words(30)), *(message for _ in range(15) for message in turn())]
    tail = codec.encode(history, TOOLS)[-32:]
    reply = [*codec.encode_text(words(100)), codec.stop_ids[0]]

    def parse(chunk):
        parser = codec.parser(tail, [], TOOLS, [])
        for at in range(0, len(reply), chunk):
            parser.feed(reply[at : at + chunk])
        parser.finish()

    def refuse():
        with suppress(Refusal):
            codec.encode([Message("user", "The flight leaves at nine. " * 400_000)], TOOLS, limit=131_072)

    def reference():
        families.ids_of(family, families.template_text(family, history + turn(), TOOLS, add_generation_prompt=True))

    reference()
    return {
        "whole history, transformers": milliseconds(reference, repeats // 10),
        "first call": milliseconds(lambda: codec.encode([SYSTEM, Message("user", words(30))], TOOLS), repeats),
        "later call": milliseconds(
            lambda: codec.extend(history + turn(), TOOLS, reply_at=len(history), reply_ids=reply), repeats
        ),
        "reply, whole": milliseconds(lambda: parse(len(reply)), repeats),
        "reply, by token": milliseconds(lambda: parse(1), repeats),
        "10 MB refused": milliseconds(refuse, 1),
    }


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--repeats", type=int, default=200)
    repeats = max(options.parse_args().repeats, 10)
    rows = {family.name: measure(family, repeats) for family in FAMILIES}
    print("| CPU ms |", " | ".join(rows), "|")
    for what in rows[FAMILIES[0].name]:
        print(f"| {what} |", " | ".join(f"{row[what]:.2f}" for row in rows.values()), "|")


if __name__ == "__main__":
    main()
