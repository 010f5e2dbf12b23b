"""One episode's sandboxes: it rewrites the requests for the reaper, so that their commands run inside.

Invariant: of the episode's private folder, a sandbox shows only the files that a verifier inside it was promised.
"""

import json
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from . import enter
from .choice import Sandbox
from .view import Mount

Request = dict[str, Any]


class EpisodeSandbox:
    def __init__(self, sandbox: Sandbox, workdir: Path, private: Path) -> None:
        self._sandbox = sandbox
        self._workdir = workdir
        self._folder = private / "sandbox"
        self._folder.mkdir()

    def agent(self, request: Request, variables: Iterable[str], own_files: Sequence[Path]) -> Request:
        """`variables` are the episode's own. A container gets no others, as they describe this machine."""
        scripts = self._sandbox.verifier.scripts if self._sandbox.verifier else ()
        mounts = self._sandbox.mounts(also_hidden=[script for script in scripts if script not in own_files])
        return request | {"argv": [*self._entry("agent", variables, mounts), *request["argv"]]}

    def verifier(self, request: Request, variables: Iterable[str]) -> Request:
        verifier = self._sandbox.verifier
        assert verifier is not None
        argv = [*request["argv"][:-1], verifier.command]
        env = {name: value for name, value in request["env"].items() if name not in verifier.withheld}
        if verifier.runs_outside:
            entry = self._entry("code", variables, self._sandbox.mounts(also_hidden=verifier.outside_scripts))
            script = self._folder / "run"
            script.write_text(f'#!/bin/sh\nexec {shlex.join(entry)} "$@"\n')
            script.chmod(0o700)
            return request | {"argv": argv, "env": env | {"FORGE_SANDBOX": str(script)}}
        mounts = self._sandbox.mounts(also_shown=[script.parent for script in verifier.scripts])
        mounts += [Mount("read", env[name]) for name in ("FORGE_AGENT_STDOUT", "FORGE_TASK_FILE") if name in env]
        if "FORGE_REWARD_FILE" in env:
            mounts.append(Mount("write", str(Path(env["FORGE_REWARD_FILE"]).parent)))
        return request | {"argv": [*self._entry("verifier", variables, mounts), *argv], "env": env}

    def removal(self) -> list[str] | None:
        """The command that removes the episode's containers, which are no child processes and outlive a kill.

        Any words after it are run next.
        """
        if not self._sandbox.image:
            return None
        return self._command("remove", "removal", {})

    def failure(self) -> str | None:
        path = self._folder / enter.FAILURE_FILE
        return path.read_text(errors="replace") if path.exists() else None

    def _entry(self, name: str, variables: Iterable[str], mounts: Sequence[Mount]) -> list[str]:
        # The working folder is a mount of its own, so the agent cannot replace it with a link for the hooks to follow.
        own = [Mount("write", str(self._workdir.parent)), Mount("write", str(self._workdir))]
        plan = {
            "image": self._sandbox.image,
            "workdir": str(self._workdir),
            "mounts": [*mounts, *own],
            "variables": list(variables),
            "from_verifier": name == "code",
        }
        return self._command("run", name, plan)

    def _command(self, action: str, name: str, plan: enter.Plan) -> list[str]:
        path = self._folder / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(plan | {"executable": self._sandbox.executable(), "folder": str(self._folder)}))
        return [sys.executable, "-I", "-S", "-Xutf8", enter.__file__, action, str(path)]
