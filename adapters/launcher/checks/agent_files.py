"""Telling a program that the agent failed to deliver from a verifier that the user has mistyped.

In `python solution.py` and in `python verfiy.py` alike, the file is sought in the episode's folder and is not there.
Only its name can tell them apart.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from forgeway.spelling import nearest

_VERIFIER_WORDS = ("verify", "verifier", "check", "test", "grade", "score", "eval", "evaluate", "judge", "reward")
_TYPO_SIMILARITY = 0.8
_PYTHON_CANNOT_OPEN = re.compile(r"""python[\d.]*: can't open file ['"](?P<file>.+)['"]: """)
_DASH_CANNOT_OPEN = re.compile(r"sh: 0: (?:cannot|Can't) open (?P<file>[^:]+)")
_SHELL_CANNOT_RUN = re.compile(
    r"(?P<shell>[^:]+): (?:(?:line )?\d+: )?(?P<file>[^:]+): "
    r"(?:(?P<unknown>(?:command )?not found)|Permission denied|No such file or directory)$"
)


@dataclass(frozen=True)
class AgentFiles:
    workdir: Path
    prompt: str
    users_folder: Path

    def explain(self, stderr: str) -> bool:
        """Whether what could not be run, by the last such complaint, is the agent's file or a command in its script."""
        for line in reversed(stderr.splitlines()):
            if found := _PYTHON_CANNOT_OPEN.search(line) or _DASH_CANNOT_OPEN.search(line):
                return self._is_agents(found["file"])
            if found := _SHELL_CANNOT_RUN.match(line):
                if (self.workdir / found["shell"]).is_file() and self._is_agents(found["shell"]):
                    return True
                was_sought_on_path = found["unknown"] and "/" not in found["file"]
                return not was_sought_on_path and self._is_agents(found["file"])
        return False

    def _is_agents(self, written: str) -> bool:
        path = Path(os.path.normpath(self.workdir / written))
        if not path.is_relative_to(self.workdir):
            return False
        relative = path.relative_to(self.workdir)
        if str(relative) in self.prompt:
            return True
        words = re.findall(r"[a-z]+", str(relative).lower())
        if any(nearest(word, _VERIFIER_WORDS, cutoff=_TYPO_SIMILARITY) for word in words):
            return False
        users_files = (one.name for one in (self.users_folder / relative.parent).glob("*"))
        return not nearest(relative.name, users_files, cutoff=_TYPO_SIMILARITY)
