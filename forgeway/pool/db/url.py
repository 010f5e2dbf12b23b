"""Reading `database_url` as libpq would, for a driver that knows only some of libpq's options.

Invariants:
- No error and no address holds any part of a password.
- An option that asks for a protection is never ignored: it is followed, or refused by name.
"""

import re
import socket
import ssl
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlencode

from ...errors import ForgewayError

UNREADABLE = "database_url cannot be read; write it as postgresql://USER:PASSWORD@HOST:PORT/NAME"
_CONNECT_SECONDS = 10
# Unlike libpq, we probe an idle connection soon: that ends a long statement whose server has vanished.
_TCP_OPTIONS = {
    "keepalives_idle": ("TCP_KEEPIDLE", 30),
    "keepalives_interval": ("TCP_KEEPINTVL", 10),
    "keepalives_count": ("TCP_KEEPCNT", 3),
    "tcp_user_timeout": ("TCP_USER_TIMEOUT", 0),
}
_NUMBERS = ("connect_timeout", "keepalives", *_TCP_OPTIONS)
# These change nothing for us. The driver always speaks UTF-8, and only one host of a list can take our writes.
_WITHOUT_EFFECT = (
    "client_encoding", "fallback_application_name", "gssdelegation", "load_balance_hosts", "max_protocol_version",
    "min_protocol_version", "sslcompression", "sslkeylogfile", "sslsni",
)  # fmt: skip
# The driver cannot follow these, unless they have one of the values that demand nothing.
_UNSUPPORTED = {
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    "replication": ("0", "false", "no", "off"),
    **dict.fromkeys(("require_auth", "requirepeer", "sslcrldir", "oauth_issuer", "oauth_client_id"), ()),
}
# A password may hold @, / and ? as they are, so the last @ ends it, unless that is in the value of one of these options.
_OPTION_WITH_TEXT = re.compile(
    r"\?(\w+=[^&]*&)*(user|password|passfile|host|dbname|options|ssl\w+|\w*application_name)="
)


@dataclass(frozen=True, kw_only=True, repr=False)
class DatabaseUrl:
    user: str
    password: str
    address: str
    """The hosts and ports. Empty for the local socket."""
    path: str
    options: dict[str, str] = field(default_factory=dict)

    def without_secrets(self) -> str:
        """For libpq's own programs."""
        options = {name: value for name, value in self.options.items() if name != "sslpassword"}
        return self._join(quote(self.user, safe=""), options)

    def for_driver(self) -> str:
        """asyncpg sends every option that it does not know to the server, as a setting."""
        options = {"application_name": "forgeway", **self.options}
        for name in (*_NUMBERS, *_WITHOUT_EFFECT, *_UNSUPPORTED):
            options.pop(name, None)
        if options.pop("requiressl", None) == "1":
            options.setdefault("sslmode", "require")
        if options.pop("channel_binding", None) == "require":
            # The driver has no channel binding. A checked certificate keeps out a man in the middle as well.
            options = {"sslrootcert": "system", **options, "sslmode": "verify-full"}
        if options.get("sslrootcert") == "system":
            roots = ssl.get_default_verify_paths()
            options |= {"sslrootcert": roots.cafile or roots.openssl_cafile, "sslmode": "verify-full"}
        options.pop("hostaddr", None)
        return self._join(f"{quote(self.user, safe='')}:{quote(self.password, safe='')}", options, self._dialled())

    @property
    def connect_seconds(self) -> int:
        return max(int(self.options.get("connect_timeout", 0)), 0) or _CONNECT_SECONDS

    def tune(self, connection: socket.socket) -> None:
        """Apply the options for TCP, as far as this system has them."""
        if connection.family == socket.AF_UNIX:
            return
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(self.options.get("keepalives", 1)))
        for name, (constant, default) in _TCP_OPTIONS.items():
            value = max(int(self.options.get(name, 0)), 0) or default
            if value and hasattr(socket, constant):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, constant), value)

    def _dialled(self) -> str:
        """`hostaddr` replaces the hosts' names with numbers, and keeps their ports."""
        if "hostaddr" not in self.options:
            return self.address
        numbers = self.options["hostaddr"].split(",")
        ports = [host.rpartition("]")[2].partition(":")[2] for host in self.address.split(",")]
        ports += [ports[-1]] * (len(numbers) - len(ports))
        hosts = [f"[{number}]" if ":" in number else number for number in numbers]
        default = self.options.get("port", "")
        return ",".join(f"{host}:{port or default}".rstrip(":") for host, port in zip(hosts, ports, strict=False))

    def _join(self, login: str, options: dict[str, str], address: str | None = None) -> str:
        at = f"{login}@" if login.strip(":") else ""
        return f"postgresql://{at}{address or self.address}/{self.path}?{urlencode(options, quote_via=quote)}".rstrip(
            "?"
        )


def parse_url(text: str) -> DatabaseUrl:
    scheme, _, rest = text.strip().partition("://")
    if scheme.partition("+")[0] not in ("postgresql", "postgres"):
        raise ForgewayError(UNREADABLE)
    option = _OPTION_WITH_TEXT.search(rest)
    at = rest.rfind("@", 0, option.start() if option else None)
    user, _, password = rest[: max(at, 0)].partition(":")
    location, _, query = rest[at + 1 :].partition("?")
    address, _, path = location.partition("/")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    hosts_are_plain = all(re.fullmatch(r"(\[.*\]|[^:]*)(:\d*)?", host) for host in address.split(","))
    if not hosts_are_plain or not all(equals for _, equals, _ in pairs):
        raise ForgewayError(UNREADABLE)
    options = {unquote(name): unquote(value) for name, _, value in pairs if value}
    _check(options)
    password = options.pop("password", unquote(password))
    return DatabaseUrl(user=unquote(user), password=password, address=address, path=path, options=options)


def _check(options: dict[str, str]) -> None:
    for name, value in options.items():
        if name in _NUMBERS and not re.fullmatch(r"-?[0-9]{1,9}", value):
            raise ForgewayError(f"the option {name} in database_url must be a whole number")
        if name == "channel_binding" and value not in ("disable", "prefer", "require"):
            raise ForgewayError("the option channel_binding in database_url must be disable, prefer or require")
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise ForgewayError(
                f"Forgeway's driver cannot follow the option {name} in database_url; "
                "remove it, and check the server with sslmode=verify-full instead"
            )
