"""Keys that are generated into the home folder, and where a local gateway says that it listens. Private."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from .errors import ForgewayError
from .settings import Settings

ADMIN_KEY_FILE = "admin_key"


def make_home(home: Path) -> None:
    try:
        if not home.exists():
            home.mkdir(parents=True, exist_ok=True)
            (home / ".gitignore").write_text("*\n")
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        raise ForgewayError(f"cannot write to {home}: {error.strerror}; set `home` to a folder of yours") from None


def admin_key(settings: Settings) -> str:
    if settings.admin_key:
        return settings.admin_key.get_secret_value()
    return generated_secret(settings.home / ADMIN_KEY_FILE, prefix="fw-admin-")


def generated_secret(path: Path, *, prefix: str = "") -> str:
    """The file's content, made on first use with mode 0600. Processes that start together get the same one."""
    if not path.exists():
        make_home(path.parent)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(prefix + secrets.token_hex(24))
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, path)
    try:
        secret = path.read_text().strip()
    except OSError as error:
        raise ForgewayError(f"cannot read {path}: {error.strerror}; run as the user who owns it") from None
    if not secret:
        raise ForgewayError(f"{path} is empty; restore it, or delete it to have a new one made")
    return secret


def local_url(settings: Settings) -> str:
    """Where a process on this machine reaches the gateway that these settings describe."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.gateway.host, settings.gateway.host)
    return f"http://{f'[{host}]' if ':' in host else host}:{settings.gateway.port}"


def url_file(settings: Settings) -> Path:
    """A running gateway writes its address here, so that a port given as a flag is found too."""
    return settings.home / f"{settings.experiment}.url"


def gateway_url(settings: Settings) -> str:
    if url := os.environ.get("FORGEWAY_URL"):
        return url.rstrip("/")
    try:
        return url_file(settings).read_text().strip() or local_url(settings)
    except OSError:
        return local_url(settings)
