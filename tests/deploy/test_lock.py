"""requirements.lock against pyproject.toml. If one of these fails, run scripts/lock.sh."""

import re
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.compose import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LINES = [line for line in (ROOT / "requirements.lock").read_text().splitlines() if not line.startswith("#")]
LOCKED = dict(line.partition("==")[::2] for line in LINES)
IMAGE = {"python_version": "3.11", "sys_platform": "linux", "platform_machine": "x86_64"}


def expanded(requirements):
    for requirement in map(Requirement, requirements):
        if requirement.name == "forgeway":
            for extra in requirement.extras:
                yield from expanded(PYPROJECT["project"]["optional-dependencies"][extra])
        elif not requirement.marker or requirement.marker.evaluate(IMAGE):
            yield requirement


def test_the_lock_satisfies_all_that_the_images_install():
    groups = ",".join(re.findall(r'"\.\[(.+?)\]"', DOCKERFILE))
    wanted = [
        f"forgeway[{groups}]",
        "uv",
        *PYPROJECT["project"]["dependencies"],
        *PYPROJECT["build-system"]["requires"],
    ]
    requirements = {(canonicalize_name(one.name), one.specifier) for one in expanded(wanted)}
    assert {name for name, _ in requirements} >= {"torch", "pyarrow", "tensorboard", "wandb"}
    assert [name for name, allowed in requirements if name not in LOCKED or LOCKED[name] not in allowed] == []


def test_the_lock_holds_only_versions_and_suits_every_build_of_torch():
    assert [line for line in LINES if not re.fullmatch(r"[a-z0-9-]+==[\w.]+", line)] == []
    assert [name for name in LOCKED if name.startswith(("nvidia-", "cuda-"))] == []


def test_the_images_torch_is_the_one_that_the_tests_run():
    assert f"torch=={LOCKED['torch']}" in (ROOT / "Makefile").read_text().split()


def test_every_install_in_the_dockerfile_follows_the_lock():
    (copied,) = re.findall(r"^COPY requirements\.lock (\S+)$", DOCKERFILE, re.MULTILINE)
    assert "\n!requirements.lock\n" in (ROOT / ".dockerignore").read_text()
    assert DOCKERFILE.index(f"ENV UV_CONSTRAINT={copied} ") < DOCKERFILE.index("RUN uv pip install")
    assert all(f"--constraint {copied}" in line for line in re.findall(r"RUN pip install.*", DOCKERFILE))
