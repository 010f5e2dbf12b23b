"""How an episode is executed. The driver does everything else, and is the same for every executor.

Invariant: an executor never opens or finishes an episode. It plays the one that it is given, once, and says how it went.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field

from forgeway.settings import Settings

from ...verdict import Verdict
from ..display import Display
from ..gateway import LauncherClient, Status
from ..rollout import Episode
from ..tasks.files import Task


@dataclass(frozen=True, kw_only=True)
class Context:
    """What the driver lends to its executor."""

    settings: Settings
    admin_key: str = field(repr=False)
    client: LauncherClient
    display: Display
    concurrency: int
    latest_status: Callable[[], Status]
    """As the driver last saw it, which costs no request."""


@dataclass
class Outcome:
    verdict: Verdict
    details: list[tuple[str, str]] = field(default_factory=list)
    """Titles and texts for `--dry-run`, which reads them after the episode has been cleaned up."""
    repeats_error: bool = False
    """Its error has the same cause as another episode's, so the two count as one towards stopping the run."""


class WorkerLost(OSError):
    """The process or machine that played an episode is gone, and so are the other episodes that it played."""

    def __init__(self, message: str, *, is_first: bool) -> None:
        super().__init__(message)
        self.is_first = is_first
        """Whether no other episode has reported this loss."""


class Executor(ABC):
    identity: Sequence[object]
    """What the user asked to be run, as JSON. A run with the same identity resumes, so releases must not change it."""
    scorer: str
    """What gives the reward, as messages name it."""
    open_files: int
    """How many files a running episode may hold open in this process."""
    context: Context

    @asynccontextmanager
    async def started(self, context: Context) -> AsyncIterator[None]:
        """Entered once the gateway serves calls, and left when the last episode has ended."""
        self.context = context
        yield

    @abstractmethod
    def execute(self, task: Task, episode: Episode) -> AbstractAsyncContextManager[Outcome]:
        """Entering plays the episode, and leaving cleans up. Between the two, the driver posts the verdict.

        An `OSError` fails this episode, and a `ForgewayError` stops the run. If it is cancelled, it ends what it started.
        """

    @abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """A digest of each piece of the scorer's code, by name, so that the driver can warn of an edit."""
