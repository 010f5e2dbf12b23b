"""Which of the machine's files a sandbox shows. All of them are read-only.

Invariants:
- The rule for the nearest enclosing path decides. Where one path is both shown and hidden, it is hidden.
- Mounts are made at real paths only, so no symbolic link leads around a rule.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

import forgeway
from forgeway.settings import Settings

from ..program.argv import search_path

_PROGRAM_FOLDERS = ("bin", "sbin", "shims")
_PROJECT_SECRETS = ("forgeway.toml", ".forgeway", ".git")
"""Git's history may hold the task files."""


class Mount(NamedTuple):
    kind: Literal["read", "write", "empty_folder", "empty_file", "link"]
    path: str


def mounts(shown: Iterable[Path], hidden: Iterable[Path], *, root_is_shown: bool) -> list[Mount]:
    """In the order in which to make them. A container has a root of its own, so there the machine's is not shown."""
    shown = [path for path in shown if os.path.exists(path)]  # noqa: PTH110 (Path.exists raises without permission)
    hidden = [path for path in hidden if os.path.exists(path)]  # noqa: PTH110
    rules = {path.resolve(): True for path in shown} | {path.resolve(): False for path in hidden}
    rules[Path("/")] = root_is_shown

    def parent_is_shown(path: Path) -> bool:
        return next(rules[parent] for parent in path.parents if parent in rules)

    found = []
    for path, is_shown in sorted(rules.items())[1:]:
        if is_shown != parent_is_shown(path):
            found.append(Mount("read" if is_shown else "empty_folder" if path.is_dir() else "empty_file", str(path)))
    # A link that lies in a hidden folder has to be made again, as for a program in ~/bin.
    links = {link for path in shown for link in (path, *path.parents) if link.is_symlink()}
    links = {link.parent.resolve() / link.name for link in links}
    return found + [Mount("link", str(link)) for link in sorted(links) if root_is_shown and not parent_is_shown(link)]


def shared_folders() -> list[Path]:
    """Where a machine keeps other episodes, sockets and its users' credentials."""
    return [Path.home(), *map(Path, (tempfile.gettempdir(), "/tmp", "/var/tmp", "/run", "/home"))]


def secrets_of(settings: Settings, project: Path) -> Iterator[Path]:
    yield settings.home
    if settings.file.path:
        yield Path(settings.file.path)
    for folder in (project, *project.parents):
        yield from (folder / name for name in _PROJECT_SECRETS)
        # Only files, because a virtual environment is often named .env.
        yield from filter(os.path.isfile, folder.glob(".env*"))
    database = settings.database_url.get_secret_value() if settings.database_url else ""
    # The folder of a server's socket is given as its host, in any of three places.
    in_url = re.findall(r"[?&]host=([^&]+)", database) + re.findall(r"[@/](%2[Ff][^:/?]*)", database)
    hosts = [*map(unquote, in_url), os.environ.get("PGHOST", "")]
    yield from (Path(host) for host in hosts if host.startswith("/"))


def installations(programs: Iterable[str]) -> set[Path]:
    """The folders that these programs, and all those on PATH, need in order to run."""
    named = [Path(path) for program in programs if (path := shutil.which(program, path=search_path()))]
    on_path = [Path(folder) for folder in search_path().split(os.pathsep)]
    folders = {*on_path, *(path.parent for path in named), *(path.resolve().parent for path in named)}
    prefixes = {folder.parent for folder in folders if folder.name in _PROGRAM_FOLDERS} | {Path(sys.base_prefix)}
    needed = {path for prefix in prefixes for path in _needed_by_python(prefix)}
    imported = map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    # Forgeway's own source, for `forgeway agent` and `forgeway verify`, wherever it was imported from.
    needed |= {*map(Path, forgeway.__path__), Path(__file__).parents[2]}  # a checkout keeps the adapters apart
    # With systemd, the resolver's file is a link into /run.
    found = {*named, *folders, *prefixes, *needed, *imported, Path("/etc/resolv.conf")}
    return {path for path in found if path.is_absolute()}


def _needed_by_python(prefix: Path) -> Iterator[Path]:
    """If `prefix` is a virtual environment: its interpreter's installation, and the source of its editable packages."""
    with suppress(OSError):
        for line in (prefix / "pyvenv.cfg").read_text().splitlines():
            name, _, value = (part.strip() for part in line.partition("="))
            if name == "home":
                yield Path(value).parent
    with suppress(OSError, ValueError):
        for record in prefix.glob("lib/python*/site-packages/*.dist-info/direct_url.json"):
            origin = json.loads(record.read_bytes())
            if origin.get("dir_info", {}).get("editable"):
                yield Path(unquote(urlsplit(origin["url"]).path))
