"""What users install: the wheel, its install groups, and the rules on what may import what."""

import ast
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from forgeway.up.ports import free_port
from tests.support.published_configs import save_config

ROOT = Path(__file__).parent.parent
FOLDERS = ("forgeway", "gateway", "trainer", "engine", "adapters", "migrations", "modeling")
UV = [sys.executable, "-m", "uv"]


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts]


def imported(folder):
    for path in sources(folder):
        for node in ast.walk(ast.parse(path.read_text())) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("gateway", ["torch"]),
        ("trainer", ["fastapi"]),
        ("engine", ["forgeway.pool"]),
        ("adapters", ["torch", "forgeway.pool"]),
        ("forgeway", ["torch", "fastapi"]),
        ("modeling", ["fastapi", "forgeway.pool"]),
    ],
)
def test_a_folder_imports_only_what_its_job_allows(folder, forbidden):
    prefixes = tuple(f"{name}." for name in [*forbidden, "vllm", *(f"forgeway.{other}" for other in FOLDERS)])
    if folder == "engine":  # one file of it runs inside vLLM
        prefixes = tuple(prefix for prefix in prefixes if prefix != "vllm.")
    if folder in ("trainer", "engine"):  # it holds what these two share
        prefixes = tuple(prefix for prefix in prefixes if prefix != "forgeway.modeling.")
    assert [name for name in imported(folder) if f"{name}.".startswith(prefixes)] == []


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, copy / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=copy, check=True, capture_output=True
    )
    return next((copy / "dist").glob("*.whl"))


def test_the_wheel_holds_every_file_under_the_one_name(wheel):
    expected = {
        str(Path("forgeway", "" if folder == "forgeway" else folder, path.relative_to(ROOT / folder)))
        for folder in FOLDERS
        for path in sources(folder)
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def install(folder, requirement, *, with_torch=False):
    subprocess.run([*UV, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    python = folder / "bin/python"
    if with_torch:  # as the Makefile does, so that pip's configuration chooses the build
        subprocess.run(
            [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", "torch==2.13.0"],
            check=True,
        )
    subprocess.run([*UV, "pip", "install", "--quiet", "--python", python, requirement], check=True)
    variables = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH")
    }
    variables |= {"FORGEWAY_GATEWAY__PORT": str(free_port()), "FORGEWAY_ENGINE__PORT": str(free_port())}

    def run(program, *arguments):
        command = [folder / "bin" / program, *map(str, arguments)]
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)

    return run


@pytest.mark.slow
def test_the_base_install_has_the_client_and_the_launcher_and_names_what_else_is_missing(wheel, tmp_path):
    run = install(tmp_path / "base", wheel)
    assert run("python", "-c", "from forgeway import Client, AsyncClient").returncode == 0
    assert [run("forgeway", command, "--help").returncode for command in ("run", "eval", "verify", "agent")] == [0] * 4
    for command, group in (("gateway", "gateway"), ("trainer", "trainer"), ("engine", "engine"), ("demo", "all")):
        assert f'pip install ".[{group}]"' in run("forgeway", command).stderr


@pytest.mark.slow
def test_the_gateways_install_has_no_torch(wheel, tmp_path):
    run = install(tmp_path / "gateway", f"{wheel}[gateway]")
    assert "No module named 'torch'" in run("python", "-c", "import torch").stderr
    assert [run("forgeway", command, "--help").returncode for command in ("gateway", "doctor", "import", "sql")] == [
        0
    ] * 4
    assert run("forgeway", "migrate").returncode == 0
    model = save_config("MiniMaxAI/MiniMax-M2", tmp_path / "model")
    assert "228.7 billion" in run("forgeway", "doctor", "--model", model, "--engine-gpus", "4x140").stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(source, wheel, tmp_path):
    requirement = f"{wheel}[all]" if source == "wheel" else f"forgeway[all] @ git+{ROOT.absolute().as_uri()}"
    run = install(tmp_path / source, requirement, with_torch=True)
    result = run("forgeway", "demo", "--steps", 1, "--port", free_port(), "--report", tmp_path / "report.json")
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert (sorted(report), report["steps"]) == (["seconds", "steps", "success_after", "success_before"], 1)
    assert "base_url" in result.stdout
