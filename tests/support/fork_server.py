"""Starts `forgeway` commands by forking a Python that has already imported their libraries, which takes seconds.

Invariants:
- A command is a real process, with its own id, signals, environment and folder. It exits as any Python program does.
- Only third-party libraries are imported ahead. Each command imports Forgeway itself, so no two share its state.
- The server ends with the process that started it.

This file is the server, and is run as a script. `forked.py` is its client.
"""

import gc
import importlib
import os
import runpy
import signal
import socket
import sys
from multiprocessing.connection import Connection


def fork_on_request(requests):
    """Returns only in a forked command, with the request that it was forked for."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child stays as a zombie
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return fork_command(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def fork_command(client_descriptor, stdout, stderr):
    """Only a parent can learn an exit status, so this process stays to send the command's id and then its status."""
    with Connection(client_descriptor) as client:
        request = client.recv()
        if pid := os.fork():
            try:
                client.send(pid)
                client.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    return request


def run(arguments, environment, folder):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # A new Python would seed these itself.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
    sys.argv = ["forgeway", *arguments]
    runpy.run_module("forgeway", run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for library in sys.argv[2:]:
        importlib.import_module(library)
    gc.freeze()
    gc.enable()
    run(*fork_on_request(socket.socket(fileno=int(sys.argv[1]))))
