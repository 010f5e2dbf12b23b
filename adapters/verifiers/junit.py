"""Fail-to-pass and pass-to-pass tests, from the JUnit XML that nearly every test runner writes.

Invariants:
- A report that was there before the tests ran is deleted, since the agent may have written it.
- A failure that the agent's code can cause is a reward of 0, not an error.
"""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from ..agent.tools import run_command
from ..verdict import Verdict

MAX_REPORT_BYTES = 100_000_000
_NAMES_SHOWN = 20


def by_tests(
    command: Sequence[str],
    *,
    fail_to_pass: Sequence[str],
    pass_to_pass: Sequence[str] = (),
    folder: Path | str = ".",
    reports: str | None = None,
    timeout: float = 900,
) -> Verdict:
    """Run the tests; 1 if every named test passes. One that is missing or skipped has not passed.

    The command writes its report to `{report}`, or to the files in `folder` that match the pattern `reports`.
    """
    if isinstance(fail_to_pass, str) or isinstance(pass_to_pass, str) or not (fail_to_pass or pass_to_pass):
        return Verdict(error="no test is named; give lists of names as fail_to_pass and pass_to_pass")
    if not reports and not any("{report}" in word for word in command):
        return Verdict(error="the test command must write JUnit XML to {report}, as in `pytest --junitxml={report}`")
    if reports and (Path(reports).is_absolute() or ".." in Path(reports).parts):
        return Verdict(error=f"the pattern {reports} must lie inside the folder, as in 'target/reports/*.xml'")
    with tempfile.TemporaryDirectory() as scratch:
        where, pattern = (Path(folder), reports) if reports else (Path(scratch), "report.xml")
        try:
            for stale in _find_reports(where, pattern):
                stale.unlink()
            argv = [word.replace("{report}", f"{scratch}/report.xml") for word in command]
            code, output = run_command(argv, Path(folder), timeout, shared=scratch)
        except OSError as error:
            return Verdict(error=f"the test command did not start: {error}")
        # The agent's code can hang the runner or keep it from reporting. An error would spare the agent its zero.
        if code is None:
            return Verdict(reward=0.0, metadata={"why": f"the tests ran for over {timeout:g} s"})
        outcomes = _read_outcomes(_find_reports(where, pattern))
    if not outcomes:
        return Verdict(reward=0.0, metadata={"why": "the tests left no report", "output": output[-500:]})
    still_failing, broken = (
        [name for name in names if not outcomes.get(name, outcomes.get(_dotted_name(name)))]
        for names in (fail_to_pass, pass_to_pass)
    )
    failed = {"still_failing": still_failing[:_NAMES_SHOWN], "broken": broken[:_NAMES_SHOWN]}
    return Verdict(
        reward=float(not still_failing and not broken), metadata={key: names for key, names in failed.items() if names}
    )


def _find_reports(folder: Path, pattern: str) -> list[Path]:
    """Ignores symbolic links that lead out of the folder, because the caller deletes these files."""
    root = folder.resolve()
    return [path for path in folder.glob(pattern) if path.is_file() and path.parent.resolve().is_relative_to(root)]


def _read_outcomes(reports: Sequence[Path]) -> dict[str, bool]:
    """Whether each test passed, under its bare name and its full one. A name that is shared needs all to pass."""
    outcomes: dict[str, bool] = {}
    for report in reports:
        try:
            if report.stat().st_size > MAX_REPORT_BYTES:
                continue
            cases = ElementTree.parse(report).iter("testcase")
        except (ElementTree.ParseError, OSError, ValueError, LookupError):
            continue
        for case in cases:
            name, group = case.get("name", ""), case.get("classname", "")
            passed = not any(child.tag in ("failure", "error", "skipped") for child in case)
            for key in (name, _dotted_name(f"{group}::{name}")):
                outcomes[key] = passed and outcomes.get(key, True)
    return outcomes


def _dotted_name(name: str) -> str:
    """pytest's `a/b.py::C::d[x]`, unittest's `d (a.b.C)` and Java's `a.b.C#d` all become `a.b.C.d`."""
    if found := re.fullmatch(r"(\w+) \(([\w.]+)\)", name):
        return f"{found[2].removesuffix(f'.{found[1]}')}.{found[1]}"
    path, bracket, parameters = name.partition("[")
    return re.sub(r"\.py::|::|[/#]", ".", path) + bracket + parameters
