"""Which engines there are: those in the settings, and those in `engine.urls_file`."""

import codecs
from pathlib import Path

from forgeway.errors import ForgewayError
from forgeway.settings.engine import EngineSettings, engine_address

from .records import Role

_MOST_BYTES = 1 << 20


def read_addresses(settings: EngineSettings) -> dict[str, Role]:
    found: dict[str, Role] = {engine_address(url): "prefill" for url in settings.prefill_urls}
    found |= dict.fromkeys(settings.addresses, "decode")
    return found | (_read_file(settings.urls_file) if settings.urls_file else {})


def _read_file(path: Path) -> dict[str, Role]:
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise ForgewayError(f"{path} is over 1 MB, too large for a list of engines; check engine.urls_file")
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ForgewayError(f"cannot read {path}: {error.strerror}; check engine.urls_file") from None
    except UnicodeDecodeError:
        raise ForgewayError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    found: dict[str, Role] = {}
    for number, line in enumerate(text.splitlines(), 1):
        words = line.partition("#")[0].split()
        prefills = words[:1] == ["prefill"]
        try:
            if words:
                found[engine_address(" ".join(words[prefills:]))] = "prefill" if prefills else "decode"
        except ValueError as error:
            raise ForgewayError(f"line {number} of {path} names no engine; {error}") from None
    return found
