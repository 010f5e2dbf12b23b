"""The pool: Postgres is the only state that Forgeway's processes share, and all SQL is in this package. Private.

Other code imports from `forgeway.pool` alone and calls methods on a `Pool`'s parts, as in `pool.versions.newest()`.
No connection or transaction leaves the package. When Postgres does not answer, a method raises `Unavailable` at once,
unless its pool came from `Pool.retrying`. A caller that must repeat several methods together, under one deadline, wraps
them in `with_retries`.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from ..ids import new_id
from ..settings import Settings
from ..types import VersionState
from .admin.erasure import Erased, Erasure
from .admin.pruning import Pruned, Pruning
from .admin.read_only_roles import ReadOnlyRoles
from .admin.sql import UserSql
from .calls import Calls, EarlierCall, EpisodeState, NewCall, NewEpisode, NewOpenReply, StoredConversation
from .changes import Changes
from .copies import Copies
from .db import Context, Record
from .db.database import open_database
from .db.embedded import EmbeddedPostgres
from .db.migrate import migrate
from .db.part import with_retries
from .episodes import Episodes
from .errors import Conflict, NoDatabase, NoExperiment, NotFound, Superseded, Unavailable
from .experiment import Experiment, require_experiment
from .faults import Fault, Faults
from .fleet import LEASE_SECONDS, Fleet, FleetSession, FleetState
from .open_replies import RESERVATION_SECONDS, OpenReplies, OpenReply
from .processes import Processes
from .reports.dashboard import CallTexts, Dashboard, Search
from .reports.diagnosis import COPIED_EPISODES, Diagnosis, Evidence, HeldOut
from .reports.exclusions import TWO_MODELS_ADVICE, Exclusions, to_mend
from .reports.records import Records, Selection
from .reports.status import Status
from .routes import StoredRoutes
from .runs import RunLockRequest, Runs
from .sft_data import Candidate, ImportedEpisode, SftData
from .versions import Versions, is_pruned
from .window.admission import Admission, GroupRequest
from .window.batches import Batch
from .window.committed_steps import CommittedSteps
from .window.expiry import Expiry
from .window.rescoring import Correction, Rescored, Rescoring
from .window.steps import Weights
from .window.trainer_lock import TrainerLock, Trainers

__all__ = [  # noqa: RUF022
    # Opening a pool
    "open_pool", "Pool", "EmbeddedPostgres",
    # Errors and outages
    "Conflict", "NoDatabase", "NoExperiment", "NotFound", "Superseded", "Unavailable", "with_retries",
    # Serving calls
    "EarlierCall", "EpisodeState", "GroupRequest", "NewCall", "NewEpisode", "NewOpenReply", "OpenReply",
    "Fault", "RESERVATION_SECONDS", "StoredConversation",
    # The launcher, and corrected rewards
    "Correction", "Rescored", "RunLockRequest",
    # Versions and engines
    "FleetSession", "LEASE_SECONDS", "FleetState", "VersionState", "is_pruned",
    # Training
    "Batch", "Candidate", "ImportedEpisode", "TrainerLock", "Weights",
    # Reports and administration
    "COPIED_EPISODES", "Erased", "Evidence", "Pruned", "Record", "Search", "Selection", "TWO_MODELS_ADVICE", "to_mend",
    "CallTexts", "HeldOut",
]  # fmt: skip


class Pool:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.settings = context.settings
        self._database = context.database
        self.address = self._database.address

        # What the gateway and the trainer work with.
        self.experiment = Experiment(context)
        self.admission = Admission(context)
        self.episodes = Episodes(context)
        self.calls = Calls(context)
        self.routes = StoredRoutes(context)
        self.faults = Faults(context)
        self.open_replies = OpenReplies(context)
        self.versions = Versions(context)
        self.committed_steps = CommittedSteps(context)
        self.fleet = Fleet(context)
        self.changes = Changes(context)
        self.sft = SftData(context)
        self.runs = Runs(context)
        self.rescoring = Rescoring(context)

        # Reports and administration.
        self.records = Records(context)
        self.dashboard = Dashboard(context)
        self.diagnosis = Diagnosis(context)
        self.exclusions = Exclusions(context)
        self.erasure = Erasure(context)
        self.pruning = Pruning(context)
        self.read_only_roles = ReadOnlyRoles(context)
        self.sql = UserSql(context)

        # Operations on the pool as a whole.
        self.status = Status(context).read
        self.full_disk = self._database.full_disk
        self.sweep = Expiry(context).sweep
        self.reporting = Processes(context).reporting
        self.trainer_lock = Trainers(context).lock

    def retrying(self, seconds: float) -> "Pool":
        """The same pool, on the same connections, with methods that wait this long for Postgres to come back."""
        return Pool(replace(self._context, retry_seconds=seconds))


@asynccontextmanager
async def open_pool(
    settings: Settings, *, create: bool = True, workers: int = 1, use_reserve: bool = False
) -> AsyncIterator[Pool]:
    """Connect and migrate, starting the embedded Postgres if needed. Commands that only read pass `create=False`.

    `workers` is how many processes like this one share the server's connections. `use_reserve` is for `forgeway prune`.
    """
    async with AsyncExitStack() as stack:
        folder = None
        if settings.database_url:
            url = settings.database_url.get_secret_value()
        else:
            embedded = EmbeddedPostgres(settings.home, use_reserve=use_reserve)
            if not create and not embedded.exists:
                raise NoDatabase(
                    f"there is no database in {settings.home}; run `forgeway up` first, or set `home` or database_url"
                )
            url = stack.enter_context(embedded).url
            stack.enter_context(embedded.kept_running())
            folder = embedded.folder
        database = await open_database(url, settings.db_schema, folder=folder, workers=workers)
        stack.push_async_callback(database.close)
        if not create:
            await require_experiment(database, settings.experiment)
        await migrate(database)
        context = Context(database, settings, process_id=new_id("process"))
        if folder or create:  # a reader of an external database may have a role that cannot write
            await Copies(context).adopt()
        yield Pool(context)
