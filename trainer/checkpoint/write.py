"""Writing a version's folder. Rank 0 writes what engines load, and in a checkpoint each rank writes its own state.

Everything is written from copies in host memory, so the next step can compute meanwhile.

Invariant: a disk that fails on one rank makes all ranks give up at the same point, so none waits for another for ever.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from forgeway.errors import ForgewayError
from forgeway.types import CANARY_FOLDER

from ..canary import Canary
from ..optimizer import Snapshot
from ..ranks import Ranks
from . import folders, pieces
from .hf_files import AdapterFiles, ModelFiles
from .state import save_state


class SavedModel(NamedTuple):
    """The policy or the draft, as copied to host memory."""

    subfolder: str
    snapshot: Snapshot
    files: AdapterFiles | ModelFiles


def write_version(folder: Path, models: Sequence[SavedModel], canary: Canary | None, ranks: Ranks) -> str | None:
    """Returns None once the folder is whole and durable, or else the reason why it cannot be written now."""
    try:
        with _failing_together(ranks):
            if ranks.rank == 0:
                folders.make_root(folder.parent)
                for model in models:
                    (folder / model.subfolder).mkdir(exist_ok=True)
        checksums = _write_state(folder, models, ranks)
        for model in models:
            with _failing_together(ranks), pieces.joined(model.snapshot.weights, ranks) as weights:
                if ranks.rank == 0:
                    model.files.write(folder / model.subfolder, weights)
        with _failing_together(ranks):
            if ranks.rank == 0:
                if canary:
                    canary.write(folder / CANARY_FOLDER)
                folders.seal(folder, checksums)
    except OSError as error:
        return str(error)
    return None


def add_state(folder: Path, models: Sequence[SavedModel], ranks: Ranks) -> str | None:
    """Make a committed version's folder a checkpoint, or say why that cannot be done. What engines load is not touched."""
    try:
        with _failing_together(ranks):
            if ranks.rank == 0:
                folders.remove(folder / folders.STATE)  # a damaged one, or what a crash in here has left
                (folder / folders.STATE).mkdir()
        checksums = _write_state(folder, models, ranks)
        with _failing_together(ranks):
            if ranks.rank == 0:
                folders.seal_added_state(folder, checksums)
    except OSError as error:
        if ranks.rank == 0:
            folders.remove(folder / folders.STATE)
        return str(error)
    return None


def _write_state(folder: Path, models: Sequence[SavedModel], ranks: Ranks) -> dict[Path, str]:
    """Write the snapshots that have the optimizer's state, and return the checksums of all ranks' files."""
    paths: list[Path] = []
    for model in models:
        if model.snapshot.state:
            paths += save_state(folder / folders.STATE / model.subfolder, model.snapshot.state, ranks)
    with _failing_together(ranks):
        own = {path: folders.sync(path) for path in paths}
    checksums = {path: checksum for of_rank in ranks.disk.gather(own) for path, checksum in of_rank.items()}
    if ranks.rank == 0 and not all(path.exists() for path in checksums):
        raise ForgewayError(f"the nodes do not share {folder.parent}; mount one folder there on all of them")
    return checksums


@contextmanager
def _failing_together(ranks: Ranks) -> Iterator[None]:
    """If the disk fails inside on any rank, all of them raise `OSError`."""
    own_failure = None
    try:
        yield
    except (OSError, SafetensorError) as error:
        own_failure = str(error)
    for failure in ranks.disk.gather(own_failure):
        if failure is not None:
            raise OSError(failure)
