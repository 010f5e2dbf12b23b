"""The home folder: the keys that are generated into it, and the address of a local gateway. Private.

Invariants:
- A generated key is written once, whole, and only its owner can read it. Processes that start together get the same key.
- The dashboard's login link never holds the admin key.
- A gateway's address counts only while that gateway holds a lock on its file. So a copy of a home names no gateway.
"""

import errno
import fcntl
import hmac
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "free some space, or run `forgeway prune`" if full else "set `home` to a folder of yours"
        raise ForgewayError(f"cannot write to {home}: {error.strerror}; {fix}") from None


def admin_key(settings: Settings) -> str:
    if settings.admin_key:
        return settings.admin_key.get_secret_value()
    return generated_secret(settings.home / ADMIN_KEY_FILE, prefix="fw-admin-")


def viewer_key(admin_key: str) -> str:
    """The dashboard's key. It can only read, so a link that leaks into a log cannot score or erase episodes."""
    return "fw-viewer-" + hmac.new(admin_key.encode(), b"dashboard", "sha256").hexdigest()[:32]


def login_link(url: str, admin_key: str) -> str:
    # Browsers never send what follows the `#`, so the key stays out of proxies' logs.
    return f"{url}/#key={viewer_key(admin_key)}"


def generated_secret(path: Path, *, prefix: str = "") -> str:
    """Reads the secret in this file, which is created with mode 0600 on first use."""
    if not path.exists():
        make_home(path.parent)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary:
            temporary.write(prefix + secrets.token_hex(24))
            temporary.flush()
            os.fsync(temporary.fileno())
            with suppress(FileExistsError):  # another process was first, and its secret stands
                os.link(temporary.name, path)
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
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{settings.gateway.port}"


@contextmanager
def publishing_url(settings: Settings) -> Iterator[None]:
    """Keeps a running gateway's address in the home, so that clients find it even if its port was given as a flag."""
    url, path = local_url(settings), _url_file(settings)
    with ExitStack() as cleanup:
        # With both keys and the database given, the home need not exist or be writable.
        with suppress(OSError):
            fcntl.flock(cleanup.enter_context(path.open("a")), fcntl.LOCK_SH)
            path.write_text(url)
        try:
            yield
        finally:
            cleanup.close()
            with suppress(OSError):
                if not _is_locked(path):  # another worker may still be serving
                    path.unlink()


def gateway_url(settings: Settings) -> str:
    if url := os.environ.get("FORGEWAY_URL"):
        return url.rstrip("/")
    path = _url_file(settings)
    with suppress(OSError):
        if _is_locked(path) and (url := path.read_text().strip()):
            return url
    return local_url(settings)


def lacks_own_gateway(settings: Settings) -> bool:
    """Whether the home has a database of its own and no running gateway, so that any gateway serves other data."""
    has_database = not settings.database_url and (settings.home / "postgres").is_dir()
    return has_database and not any(map(_is_locked, settings.home.glob("*.url")))


def _url_file(settings: Settings) -> Path:
    return settings.home / f"{settings.experiment}.url"


def _is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
