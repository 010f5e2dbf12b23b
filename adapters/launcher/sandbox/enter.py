"""Runs a command in a sandbox, and exits as the command did. It needs only the standard library, so it starts quickly.

    enter.py run PLAN COMMAND...         PLAN is a JSON file that `episode.py` writes
    enter.py remove PLAN [COMMAND...]    removes the episode's containers, and then becomes the command

Invariants:
- A failure of the sandbox itself is written to a file that no sandbox shows. An exit status could be the agent's choice.
- A container's name is on disk before the container exists, so it can be removed after this process is killed.
- No variable's value is in a command line, where other users could read it.
"""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

BWRAP_OPTIONS = (
    *("--unshare-all", "--share-net", "--die-with-parent", "--new-session"),
    *("--cap-drop", "ALL"),  # or root would keep its capabilities
    *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
)
_DOCKER_OPTIONS = (
    *("--interactive", "--pull", "never", "--network", "host"),
    *("--cap-drop", "ALL", "--security-opt", "no-new-privileges", "--env", "HOME=/tmp"),
)
FAILURE_FILE = "failure"
_CONTAINER_PREFIX = "forgeway-"
_FAILURE_EXIT = 125

Plan = dict[str, Any]


class SandboxFailure(Exception):
    pass


def run(plan: Plan, command: Sequence[str]) -> int:
    if shared := os.environ.get("FORGE_SANDBOX_SHARE"):
        plan["mounts"].append(["write", shared])
    variables = dict(os.environ)
    if plan["from_verifier"]:
        variables = {name: value for name, value in variables.items() if not name.startswith("FORGE_")}
    workdir = Path(plan["workdir"])
    # The agent may have locked its folder, and in a sandbox not even root could enter it then.
    for folder in (workdir.parent, workdir):
        folder.chmod(folder.stat().st_mode | 0o700)
    if "/" in command[0] and not command[0].startswith("/"):
        # The agent may have failed to write this program. A shell then exits with 127, and the sandbox has not failed.
        command = ["/bin/sh", "-c", '"$@"', "sh", *command]
    start = Path.cwd() if Path.cwd().is_relative_to(workdir) else workdir
    return (_in_container if plan["image"] else _in_bubblewrap)(plan, command, str(start), variables)


def _in_bubblewrap(plan: Plan, command: Sequence[str], start: str, variables: dict[str, str]) -> int:
    options = [*BWRAP_OPTIONS, "--chdir", start]
    for kind, path in plan["mounts"]:
        options += {
            "read": ["--ro-bind", path, path],
            "write": ["--bind", path, path],
            "empty_folder": ["--tmpfs", path],
            "empty_file": ["--ro-bind", os.devnull, path],
            "link": ["--symlink", os.path.realpath(path), path],
        }[kind]
    with tempfile.TemporaryFile(dir=plan["folder"]) as status:
        line = [plan["executable"], *options, "--json-status-fd", str(status.fileno()), "--", *command]
        code = subprocess.call(line, env=variables, pass_fds=[status.fileno()])
        status.seek(0)
        # bwrap reports an exit code only for a command that it has started and has seen to its end.
        if b'"exit-code"' not in status.read():
            raise SandboxFailure(f"bwrap could not run {command[0]} (status {code})")
    return code


def _in_container(plan: Plan, command: Sequence[str], start: str, variables: dict[str, str]) -> int:
    docker, name = plan["executable"], _CONTAINER_PREFIX + os.urandom(8).hex()
    options = [*_DOCKER_OPTIONS, "--name", name, "--workdir", start, "--user", f"{os.getuid()}:{os.getgid()}"]
    for kind, path in plan["mounts"]:
        options += ["--mount", _docker_mount(kind, path)]
    for variable in variables:
        if variable in plan["variables"] or variable.startswith("FORGE_"):
            options += ["--env", variable]
    Path(plan["folder"], name).touch()
    line = [docker, "run", *options, "--entrypoint", command[0], plan["image"], *command[1:]]
    code = subprocess.call(line, env=variables)
    state = subprocess.run([docker, "inspect", "--format", "{{.State.Status}}", name], capture_output=True)
    _remove_container(plan, name)
    if state.stdout.strip() != b"exited":
        raise SandboxFailure(f"docker could not run {command[0]} in {plan['image']} (status {code})")
    return code


def _docker_mount(kind: str, path: str) -> str:
    fields = {
        "read": ["type=bind", f"source={path}", "readonly"],
        "write": ["type=bind", f"source={path}"],
        "empty_folder": ["type=tmpfs"],
        "empty_file": ["type=bind", f"source={os.devnull}", "readonly"],
    }[kind]
    # Docker reads the option as CSV, and a path may hold a comma.
    line = io.StringIO()
    csv.writer(line).writerow([*fields, f"target={path}"])
    return line.getvalue().removesuffix("\r\n")


def _remove_container(plan: Plan, name: str) -> None:
    if subprocess.run([plan["executable"], "rm", "--force", "--volumes", name], capture_output=True).returncode == 0:
        Path(plan["folder"], name).unlink(missing_ok=True)


def main() -> None:
    action, plan_file, *command = sys.argv[1:]
    plan = json.loads(Path(plan_file).read_bytes())
    if action == "remove":
        for record in Path(plan["folder"]).glob(f"{_CONTAINER_PREFIX}*"):
            _remove_container(plan, record.name)
        if command:
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
            os.execv(command[0], command)
        return
    try:
        if not command:
            raise SandboxFailure("FORGE_SANDBOX was given no command")
        sys.exit(run(plan, command))
    except (SandboxFailure, OSError) as failure:
        Path(plan["folder"], FAILURE_FILE).write_bytes(os.fsencode(str(failure)))
        sys.exit(_FAILURE_EXIT)


if __name__ == "__main__":
    main()
