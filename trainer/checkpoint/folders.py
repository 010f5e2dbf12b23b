"""Version folders on disk: their names, their checksums, and making them durable."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from forgeway.errors import ForgewayError

CHECKSUMS = "SHA256SUMS"
STATE = "state"
DRAFT = "draft"


def new_folder(root: Path, label: str, token: str) -> Path:
    # Engines cache by path, so even a second attempt at the same step gets another name.
    return root / f"{label}-{token}-{secrets.token_hex(4)}"


def make_root(root: Path) -> None:
    """With `weights/` above it, open to an engine that runs as another user."""
    for folder in (root.parent, root):
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)


def remove_all_but(root: Path, token: str, committed: Iterable[str]) -> None:
    """Only folders with this experiment's token: others may belong to another database, or to the user."""
    names = {Path(path).name for path in committed}
    for folder in root.glob(f"*-{token}-{'[0-9a-f]' * 8}"):
        if folder.name not in names:
            remove(folder)


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def sync(path: Path) -> str:
    """Make the file durable and readable by everyone, and return its checksum."""
    path.chmod(0o644)
    _fsync(path)
    return _checksum(path)


def seal(folder: Path, synced: Mapping[Path, str]) -> None:
    """Sync the other files, then write the checksums of all."""
    checksums = {path: synced.get(path) or sync(path) for path in folder.rglob("*") if path.is_file()}
    _write_checksums(folder / CHECKSUMS, folder, checksums)
    _fsync(folder.parent)


def seal_added_state(folder: Path, synced: Mapping[Path, str]) -> None:
    """List the state that was added to a sealed folder. A crash leaves either the old list or the new one."""
    new_list = folder / STATE / CHECKSUMS
    _write_checksums(new_list, folder, {**_listed(folder, state=False), **synced})
    new_list.replace(folder / CHECKSUMS)
    _fsync(folder)


def damage(folder: Path, *, state: bool = False) -> str | None:
    """What is wrong with the files that engines load, if anything. With `state`, the folder must be a checkpoint too."""
    try:
        if not folder.is_dir():
            return "the folder is missing"
        expected = _listed(folder, state=state)
        if not any(path.parent == folder and path.suffix == ".safetensors" for path in expected):
            return f"{CHECKSUMS} is incomplete"
        if state:
            # Every file in there would be read, so none may go unchecked.
            state_files = {*(folder / STATE).rglob("*.safetensors")}
            if not state_files or not state_files <= expected.keys():
                return f"its {STATE} folder is missing, or {CHECKSUMS} is incomplete"
        with ThreadPoolExecutor() as threads:
            found = dict(zip(expected, threads.map(_checksum, expected), strict=True))
    except PermissionError as error:
        raise ForgewayError(f"cannot read {error.filename}: {error.strerror}; run as the user who owns it") from None
    except OSError as error:
        return f"{Path(error.filename or folder).name} cannot be read ({error.strerror})"
    return next((f"{path.name} fails its checksum" for path in expected if found[path] != expected[path]), None)


def _write_checksums(file: Path, folder: Path, checksums: Mapping[Path, str]) -> None:
    """In the format of `sha256sum`. This also makes the folder's directories durable, and readable by everyone."""
    file.write_text("".join(f"{checksums[path]}  {path.relative_to(folder)}\n" for path in sorted(checksums)))
    sync(file)
    for directory in (*(path for path in folder.rglob("*") if path.is_dir()), folder):
        directory.chmod(0o755)
        _fsync(directory)


def _listed(folder: Path, *, state: bool) -> dict[Path, str]:
    """The folder's checksums. Without `state`, only those of what engines load."""
    lines = (folder / CHECKSUMS).read_text(errors="replace").replace("\0", "?").splitlines()
    return {folder / line[66:]: line[:64] for line in lines if state or not line[66:].startswith(f"{STATE}/")}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
