"""How one of an episode's processes ended."""

from dataclasses import dataclass
from enum import StrEnum


class Stage(StrEnum):
    """The processes of an episode, as messages name them."""

    SETUP = "the set-up"
    AGENT = "the agent"
    VERIFIER = "the verifier"
    TEARDOWN = "the teardown"


@dataclass(frozen=True, kw_only=True)
class ProcessResult:
    stage: Stage
    command: str
    code: int
    seconds: float
    stdout: str = ""
    stderr: str = ""
    stdout_cut: bool = False
    """The file of its output lacks the middle."""
    timed_out: bool = False
    killed: bool = False
    """By a signal, as opposed to exiting with 128 + N by itself."""
    start_error: str | None = None

    @property
    def end_of_output(self) -> str:
        return (self.stderr.strip() or self.stdout.strip())[-400:]

    def __str__(self) -> str:
        if self.start_error:
            return f"{self.stage} did not start: {self.start_error}"
        how = f"ran out of time after {self.seconds:.0f} s" if self.timed_out else f"exited with {self.code}"
        return f"{self.stage} {how}: {self.end_of_output}" if self.end_of_output else f"{self.stage} {how}"
