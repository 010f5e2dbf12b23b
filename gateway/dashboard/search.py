"""Finding a text in a call's whole messages. The text is taken literally, and case is ignored. Pure."""

from forgeway.pool import Record

from .transcript import ShownCall, ShownMessage

_CONTEXT = 60


def find_in_call(text: str, call: ShownCall) -> list[Record]:
    """One hit for each message that has the text, with the number of matches and the words around the first."""
    hits = (_find_in_message(_folded(text), message) for message in call.messages)
    return [{"call": call.facts["id"], "number": call.number, **hit} for hit in hits if hit]


def _find_in_message(needle: str, message: ShownMessage) -> Record | None:
    counts = [_folded(part.text).count(needle) for part in message.parts]
    text = next((part.text for part, count in zip(message.parts, counts, strict=True) if count), None)
    if text is None:
        return None
    start = _folded(text).index(needle)
    end = start + len(needle)
    return {
        "place": message.place,
        "role": message.role,
        "answers": message.answers,
        "matches": sum(counts),
        "before": text[max(0, start - _CONTEXT) : start].rpartition("\n")[2],
        "match": text[start:end],
        "after": text[end : end + 2 * _CONTEXT].partition("\n")[0],
    }


def _folded(text: str) -> str:
    """Lower case, with every character in its place: `İ` would become two, and `Σ` depend on what follows it."""
    return text.replace("İ", "i").lower().replace("ς", "σ")
