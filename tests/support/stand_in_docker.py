"""Stands in for the `docker` program. It isolates nothing: it runs the command here, with only the variables named.

In the folder $DOCKER_STATE it logs each command line, and keeps a file for each container until that is removed.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

IMAGE = "present:1"


def values_of(option, arguments):
    return [arguments[index + 1] for index, word in enumerate(arguments) if word == option]


def run(arguments, containers):
    end = arguments.index(IMAGE)
    options = arguments[:end]
    container = containers / values_of("--name", options)[0]
    container.write_text("created")
    variables = dict(one.split("=") if "=" in one else (one, os.environ[one]) for one in values_of("--env", options))
    command = values_of("--entrypoint", options) + arguments[end + 1 :]
    try:
        process = subprocess.Popen(command, env=variables, cwd=values_of("--workdir", options)[0])
    except OSError as error:
        print(f"docker: Error response from daemon: {error}", file=sys.stderr)
        return 127
    container.write_text("running")
    code = process.wait()
    container.write_text("exited")
    return code


def main(action, *arguments):
    state = Path(os.environ["DOCKER_STATE"])
    with (state / "log").open("a") as log:
        log.write(json.dumps([action, *arguments]) + "\n")
    container = state / "containers" / arguments[-1]
    if action == "run":
        return run(list(arguments), state / "containers")
    if action == "image":
        return 0 if arguments[-1] == IMAGE else f"Error response from daemon: No such image: {arguments[-1]}"
    if action == "inspect":
        print(container.read_text())
    if action == "rm":
        container.unlink(missing_ok=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
