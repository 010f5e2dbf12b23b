"""The environment variables of an episode's processes, and the file that carries them into a container.

Invariant: neither the agent nor a hook inherits the admin key, the database's URL or an upstream's key.
"""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from .argv import search_path

# A shorter secret, such as "test", also occurs inside harmless values, so it is not searched for.
_MIN_SECRET_LENGTH = 12


def inherited(admin_key: str, database_url: str, key_variables: Collection[str] = ()) -> dict[str, str]:
    """The launcher's own variables, without Forgeway's settings and any other variable that contains a secret.

    `key_variables` name those that hold the keys of upstreams.
    Hooks get no more than this either, because a verifier runs code that the agent wrote.
    """
    passwords = re.findall(r"://[^:/]*:(.+)@", database_url)
    keys = [os.environ.get(name, "").strip() for name in key_variables]
    secrets = [known for known in (admin_key, database_url, *passwords, *keys) if len(known) >= _MIN_SECRET_LENGTH]

    def is_secret(value: str) -> bool:
        return value == admin_key or any(known in value for known in secrets)

    kept = {name: value for name, value in os.environ.items() if not name.upper().startswith("FORGEWAY_")}
    kept = {name: value for name, value in kept.items() if name not in key_variables}
    return {name: value for name, value in kept.items() if not is_secret(value)} | {"PATH": search_path()}


def for_agent(variables: Mapping[str, str]) -> dict[str, str]:
    """Inherited `FORGE_` variables, such as a judge's key, are for hooks alone."""
    return {name: value for name, value in variables.items() if not name.startswith("FORGE_")}


def without_proxy(variables: Mapping[str, str], base_url: str) -> dict[str, str]:
    """The variables that exempt a local gateway from the user's proxy, which cannot reach this machine's loopback."""
    host = urlsplit(base_url).hostname
    if host not in ("127.0.0.1", "localhost", "::1") or not any(name.lower().endswith("_proxy") for name in variables):
        return {}
    exempt = ",".join(filter(None, [variables.get("no_proxy") or variables.get("NO_PROXY"), host]))
    return {} if exempt.startswith("*") else {"no_proxy": exempt, "NO_PROXY": exempt}


def write_env_file(path: Path, variables: Mapping[str, str]) -> None:
    """For `docker run --env-file`. A value with a line break is left out, so Docker takes it from the environment."""
    lines = [name if re.search(r"[\r\n]", value) else f"{name}={value}" for name, value in variables.items()]
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8", "surrogateescape")


def read_env_file(path: Path) -> dict[str, str]:
    text = path.read_text("utf-8", "surrogateescape") if path.is_file() else ""
    return dict(re.findall(r"^([A-Za-z_]\w*)=([^\r\n\0]*)", text, re.M))
