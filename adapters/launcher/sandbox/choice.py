"""The sandbox that the user asked for, and the check that it can be started.

Invariant: a sandbox that cannot work on this machine is refused before any episode starts.
"""

import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from forgeway import ForgewayError
from forgeway.settings import Settings

from ..program.argv import hook_files, program_files, scripts_among
from . import view
from .enter import BWRAP_OPTIONS
from .verifier import SandboxedVerifier, place_verifier

_CHECK_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    image: str | None
    """None for bubblewrap."""
    shown: Sequence[Path]
    hidden: Sequence[Path]
    verifier: SandboxedVerifier | None = None

    @classmethod
    def parse(cls, written: str, *, shown: Sequence[Path], hidden: Sequence[Path]) -> Self:
        kind, _, image = written.partition(":")
        if written != "bwrap" and (kind != "docker" or not image[:1].isalnum()):
            raise ForgewayError(f"there is no sandbox {written!r}; use bwrap, or docker:IMAGE as in docker:python:3.12")
        if missing := next((path for path in (*shown, *hidden) if not path.exists()), None):
            raise ForgewayError(f"{missing} does not exist, so the sandbox can neither show nor hide it")
        shown, hidden = [path.absolute() for path in shown], [path.absolute() for path in hidden]
        return cls(image=image or None, shown=shown, hidden=hidden)

    def for_commands(self, agent: Sequence[str], verify: str | None) -> Self:
        """Shows what these commands need. Their scripts must have absolute paths."""
        verifier = place_verifier(verify) if verify else None
        scripts = scripts_among(program_files(agent))
        needed = {*scripts, *(script.parent for script in scripts), *(verifier.scripts if verifier else ())}
        if not self.image:
            installed = {*program_files(agent), *hook_files(verify or "")} - needed
            needed |= {Path.cwd(), *view.installations([agent[0], *map(str, installed)])}
        return replace(self, shown=[*self.shown, *needed], verifier=verifier)

    def hiding_secrets(self, settings: Settings) -> Self:
        return replace(self, hidden=[*self.hidden, *view.secrets_of(settings, Path.cwd())])

    def mounts(self, *, also_shown: Sequence[Path] = (), also_hidden: Sequence[Path] = ()) -> list[view.Mount]:
        """Worked out where the episode runs, because each machine has its own home and temporary folder."""
        hidden = [*self.hidden, *also_hidden, *view.shared_folders()]
        return view.mounts([*self.shown, *also_shown], hidden, root_is_shown=not self.image)

    def executable(self) -> str:
        if found := shutil.which("docker" if self.image else "bwrap"):
            return str(Path(found).absolute())
        if self.image:
            raise ForgewayError("--sandbox needs the program docker, which is not on PATH; install Docker")
        raise ForgewayError("--sandbox needs the program bwrap, which is not on PATH; install the package bubblewrap")

    def check(self) -> None:
        if self.image:
            trial = [self.executable(), "image", "inspect", self.image]
            advice = f"start Docker, and run `docker pull {self.image}`"
        else:
            trial = [self.executable(), *BWRAP_OPTIONS, "/bin/sh", "-c", ":"]
            advice = "it needs user namespaces, which a sysctl, AppArmor or an enclosing container may have turned off"
        try:
            subprocess.run(trial, check=True, capture_output=True, errors="replace", timeout=_CHECK_SECONDS)
        except (OSError, subprocess.SubprocessError) as error:
            reason = str(getattr(error, "stderr", None) or error).strip()[-400:]
            raise ForgewayError(f"the sandbox cannot start ({reason}); {advice}") from None
