"""Taking a port, with an error that says what to do when it cannot be had. Private."""

import errno
import secrets
import socket

from ..errors import ForgewayError

_BELOW_EPHEMERAL_PORTS = range(20000, 32768)


def listen(host: str, port: int, *, setting: str) -> socket.socket:
    """A listening socket. `setting` is the key that a user changes to get another port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        variable = "FORGEWAY_" + setting.replace(".", "__").upper()
        if error.errno == errno.EADDRINUSE:
            raise ForgewayError(
                f"port {port} is in use; stop the program that holds it, or choose another with {variable}={port + 10}"
            ) from None
        raise ForgewayError(f"cannot listen on {host}:{port}: {error.strerror}; check the host and {setting}") from None


def free_port() -> int:
    """A port that a process can bind a while later. One that the kernel chose could go to any connection meanwhile."""
    while True:
        port = secrets.choice(_BELOW_EPHEMERAL_PORTS)
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return port
