"""What the launcher prints: a progress line that updates on a terminal, and is printed now and then in a log.

Invariant: text from agents and task files cannot move the cursor or be read as markup.
"""

import re
import sys
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from forgeway.commands.terminal import printable

from ..verdict import Verdict
from .gateway import Status

_PLAIN_LINE_SECONDS = 30
_WAIT_SHOWN_AFTER_SECONDS = 5


class Display:
    def __init__(self) -> None:
        self.groups_planned = self.groups_done = self.running = self.scored = self.errors = 0
        self._rewards: deque[float] = deque(maxlen=100)
        # In a notebook, rich would make a separate output of each line.
        self._console = Console(highlight=False, soft_wrap=True, force_jupyter=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._printed_at = self._busy_at = time.monotonic()
        self._said: set[str] = set()
        self._step: int | None = None

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, text: str) -> None:
        self._console.print(_text(text))

    def say_once(self, text: str, kind: str = "") -> None:
        """Messages of one `kind` count as the same. Without a kind, those that differ only in numbers do."""
        if (key := kind or re.sub(r"\d+", "", text)) not in self._said:
            self._said.add(key)
            self.say(text)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(*header, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*map(_text, row))
        (self._console if self._console.is_terminal else Console(width=1000, force_jupyter=False)).print(table)

    def excluded(self, title: str, excluded: Mapping[str, Any]) -> None:
        """The share of calls that is left out of training, by reason."""
        self.say(f"{title}: {excluded['summary']}")
        for warning in excluded["warnings"]:
            self.say(f"warning: {warning}")

    def count(self, verdict: Verdict) -> None:
        if verdict.reward is None:
            self.errors += 1
        else:
            self.scored += 1
            self._rewards.append(verdict.reward)

    def show(self, status: Status, *, training: bool) -> None:
        now = time.monotonic()
        if training and self._step not in (None, status["step"]) and (metrics := status["metrics"]):
            domains = metrics.get("reward_by_domain", {})
            each = ", ".join(f"{name} {reward:.3f}" for name, reward in sorted(domains.items()))
            summary = f"step {status['step']}: reward {metrics['reward_mean']:.3f}"
            if len(domains) > 1:
                summary += f" ({each})"
            if "learning_rate" in metrics:  # a trainer of release 0.1 does not record it
                summary += f", learning rate {metrics['learning_rate']:.3g}"
            self.say(summary)
        self._step = status["step"]
        if self.running:
            self._busy_at = now
        line = f"{self.groups_done}/{self.groups_planned} groups, {self.running} episodes running, {self.scored} scored"
        if self._rewards:
            line += f" (reward {sum(self._rewards) / len(self._rewards):.3f} lately)"
        line += f", {self.errors} errors, step {status['step']}, version {status['version']}"
        if now - self._busy_at > _WAIT_SHOWN_AFTER_SECONDS:
            if any(process.get("problem") for process in status["processes"]):
                line += f"; {status['waiting_for']}"  # then it is a whole sentence
            elif training:  # an evaluation or a dry run waits for no trainer
                line += f"; waiting for {status['waiting_for']}"
        if self._console.is_terminal:
            self._live.update(_text(line), refresh=True)
        elif now - self._printed_at >= _PLAIN_LINE_SECONDS:
            self._printed_at = now
            self.say(line)


def _text(text: str) -> Text:
    """Escapes control characters, and those that the terminal's encoding lacks."""
    encoding = (sys.__stdout__ or sys.stdout).encoding
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding))
