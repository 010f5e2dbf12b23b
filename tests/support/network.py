"""A network namespace with nothing but loopback, for the tests of libraries that report to their makers.

Invariant: a test that uses the `loopback_only` fixture never runs where another interface is up. It skips, and says why.

    python -m tests.support.network -m environments

runs pytest with those arguments in such a namespace, and so its Postgres and everything else that it starts. The tests
must not import these libraries at the top of a file, because collection also happens outside the namespace.
"""

import os
import subprocess
import sys

import psutil
import pytest


@pytest.fixture(scope="session")
def loopback_only():
    if others := [name for name, interface in psutil.net_if_stats().items() if interface.isup and name != "lo"]:
        pytest.skip(f"{others[0]} is up, and only loopback may be; run pytest as `python -m tests.support.network`")


def in_namespace(*command):
    """The command line that runs `command` in a new namespace."""
    # Only root may make one. Another user does so in a user namespace, and keeps their id, as Postgres refuses root.
    privileges = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
    return ["unshare", "--net", *privileges, "sh", "-c", script, "sh", *command]


def _why_no_namespace():
    try:
        trial = subprocess.run(in_namespace("true"), capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return f"status {trial.returncode}, {trial.stderr.strip()}" if trial.returncode else None


if __name__ == "__main__":
    command = [sys.executable, "-m", "pytest", "-rfEs", *sys.argv[1:]]
    if reason := _why_no_namespace():
        print(f"warning: no network namespace can be made ({reason}), so the tests that need one skip", flush=True)
    else:
        command = in_namespace(*command)
    os.execvp(command[0], command)
