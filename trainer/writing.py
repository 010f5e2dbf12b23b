"""Writing a version's folder. Each rank writes its own rows, then rank 0 joins them into what engines load.

The rows meet on disk, not on the devices, which are free for the next step meanwhile.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from forgeway.errors import ForgewayError

from . import folders
from .optimizer import Snapshot, read_weights
from .ranks import Ranks
from .servable import AdapterFiles, ModelFiles


class Copy(NamedTuple):
    """The policy's or the draft's."""

    subfolder: str
    snapshot: Snapshot
    files: AdapterFiles | ModelFiles


def write_version(folder: Path, copies: Sequence[Copy], ranks: Ranks) -> str | None:
    """On rank 0: why it cannot be written now, if so."""
    own, failure = {}, None
    try:
        folders.make_root(folder.parent)
        for copy in copies:
            shard = copy.snapshot.write(folder / folders.STATE / copy.subfolder, ranks)
            own[shard] = folders.sync(shard)
    except (OSError, SafetensorError) as error:
        failure = str(error)
    outcomes = ranks.disk.gather((own, failure))
    failure = next((failure for _, failure in outcomes if failure), None)
    if ranks.rank or failure:
        return failure
    shards = {shard: checksum for written, _ in outcomes for shard, checksum in written.items()}
    if not all(shard.exists() for shard in shards):
        raise ForgewayError(f"the nodes do not share {folder.parent}; mount one folder there on all of them")
    try:
        for copy in copies:
            copy.files.write(folder / copy.subfolder, read_weights(folder / folders.STATE / copy.subfolder))
        folders.seal(folder, shards)
    except (OSError, SafetensorError) as error:
        return str(error)
    return None
