"""How a verifier runs when there is a sandbox. It needs the answer, and it may run the agent's code, which must not.

Invariants:
- A verifier runs outside only if it puts the agent's code inside: it is `forgeway verify`, or it uses FORGE_SANDBOX.
- Any other runs inside, and gets the task's row and the reward file only if it names them.
"""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from forgeway import ForgewayError

from ..program.argv import hook_files, scripts_among, simple_commands

_GUARDED_VARIABLES = ("FORGE_TASK_FILE", "FORGE_REWARD_FILE")
_USES_SANDBOX = re.compile(r"\bFORGE_SANDBOX\b")
_READY_MADE = re.compile(r"\s*[\w./-]*\bforgeway(?= +verify\b)")
_SCRIPT_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class SandboxedVerifier:
    command: str
    runs_outside: bool
    withheld: tuple[str, ...] = ()
    """The variables that it does not get, nor their files."""
    scripts: tuple[Path, ...]
    """The files that it names. The agent does not see them."""
    outside_scripts: tuple[Path, ...] = ()
    """Those of them that no sandbox needs."""

    @property
    def notice(self) -> str | None:
        if self.runs_outside:
            return None
        if "FORGE_TASK_FILE" not in self.withheld:
            return (
                "the verifier runs in the sandbox, with its task's row. If it runs the agent's code, that can read the "
                "row too, unless it is started through $FORGE_SANDBOX; see docs/guides/sandbox.md"
            )
        return f"the verifier runs in the sandbox, without {' and '.join(self.withheld)}, which it does not name"


def place_verifier(command: str) -> SandboxedVerifier:
    texts = {path: _start_of(path) for path in scripts_among(hook_files(command))}
    scripts, text = tuple(texts), "\n".join([command, *texts.values()])
    is_one_command = len(simple_commands(command)) == 1 and not re.search(r"`|\$\(", command)
    if is_one_command and (ready_made := _READY_MADE.match(command)):
        # It runs in the agent's folder, so Python must import nothing from there, even with PYTHONPATH=.
        command = shlex.join([sys.executable, "-E", "-P", "-m", "forgeway"]) + command[ready_made.end() :]
        return SandboxedVerifier(command=command, runs_outside=True, scripts=scripts)
    if _USES_SANDBOX.search(text):
        outside = tuple(path for path in scripts if _USES_SANDBOX.search(texts[path]))
        return SandboxedVerifier(command=command, runs_outside=True, scripts=scripts, outside_scripts=outside)
    if runner := re.search(r"forgeway +verify +(tests|agent)\b", text):
        raise ForgewayError(
            f"with --sandbox, `{runner[0]}` must be the whole of --verify, so that the code it runs cannot read the "
            'answer. Or start each other command that touches the agent\'s files with "$FORGE_SANDBOX", as in: '
            f'"$FORGE_SANDBOX" make && {runner[0]} …'
        )
    withheld = () if "forgeway verify" in text else tuple(name for name in _GUARDED_VARIABLES if name not in text)
    return SandboxedVerifier(command=command, runs_outside=False, withheld=withheld, scripts=scripts)


def _start_of(script: Path) -> str:
    try:
        with script.open("rb") as file:
            return file.read(_SCRIPT_BYTES).decode(errors="replace")
    except OSError as error:
        raise ForgewayError(f"cannot read the verifier's file {script}: {error.strerror}") from None
