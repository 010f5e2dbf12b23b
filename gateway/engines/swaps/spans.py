"""Which versions sampled a reply that may go on through swaps of full weights. No I/O.

An engine can score a probe only once it runs again, so after a swap its replies go on with weights that are not yet
verified. The engine gives those weights a label of their own, and ends each reply with the label of every token.

Invariants:
- From the notice of a pause until its weights are verified, a reply's tokens are held back.
- A token counts only if the leader has published its label as a version's.
- The engine's own spans are exact. Without them, a version's span is all the tokens that it may have sampled.
"""

from collections.abc import Iterable, Sequence

from forgeway.types import VersionSpan

from ..completions import LabelSpan
from ..records import EngineStatus, ServedVersion


class SpanTracker:
    """Follows the swaps on one engine during one request. It counts tokens from the start of that request's reply."""

    def __init__(self, version: int, served: ServedVersion, *, may_span: bool) -> None:
        self._may_span = may_span
        self._versions = {label: version for label in (served.label, served.trial_label) if label}
        self._starts = [(version, 0)]
        """Each version that the engine has held, and the first token that it may have sampled."""
        self._reported: list[VersionSpan] = []
        self.unverified: set[str] = set()
        """The labels of the swaps that have begun and not succeeded."""
        self.released = 0
        """How many tokens are no longer held back."""
        self.awaits_kv = False
        """Whether the engine has yet to fetch KV from a prefill engine. That KV is of no use to other weights."""

    @property
    def can_be_kept(self) -> bool:
        """Whether the engine may be paused under this request, and go on with other weights."""
        return self._may_span and not self.awaits_kv

    def observe(self, status: EngineStatus) -> None:
        if not self._may_span:
            return
        if status.swap and status.swap.stage == "pausing":
            self.unverified.add(status.swap.label)
        for version, served in status.serves.items():
            if served.label and served.trial_label and served.trial_label not in self._versions:
                self._versions |= {served.trial_label: version, served.label: version}
                self._starts.append((version, self.released))
                self.unverified.discard(served.trial_label)

    def expects(self, label: str) -> bool:
        """Whether the swaps that it was told of explain that the engine's weights have this label."""
        return label in self._versions or bool(self.unverified)

    def take_report(self, spans: Sequence[LabelSpan]) -> int:
        """Take the engine's own spans. Returns how many tokens come before the first that no known version sampled."""
        self._reported = []
        for span in spans:
            if span.label not in self._versions:
                break
            self._reported.append(VersionSpan(self._versions[span.label], span.start, span.end))
        return self._reported[-1].end if self._reported else 0

    def spans(self, tokens: int, *, offset: int = 0) -> list[VersionSpan]:
        """The spans of the first `tokens` tokens, moved by `offset`."""
        spans = self._reported
        if not spans or spans[-1].end < tokens:
            spans = [VersionSpan(version, start, tokens) for version, start in self._starts]
        return [VersionSpan(v, offset + start, offset + min(end, tokens)) for v, start, end in spans if start < tokens]


def joined(spans: Iterable[VersionSpan]) -> list[VersionSpan]:
    """Neighbours of one version become one span."""
    result: list[VersionSpan] = []
    for span in spans:
        if result and result[-1].version == span.version:
            result[-1] = result[-1]._replace(end=span.end)
        else:
            result.append(span)
    return result
