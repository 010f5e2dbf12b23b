"""The shape of the source tree: small folders, and a pool that is used only through `forgeway.pool`."""

import ast
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import forgeway.pool

ROOT = Path(__file__).parent.parent
FOLDERS = ("forgeway", "gateway", "trainer", "engine", "adapters", "migrations", "modeling")
MAX_LOOSE_FILES = 16
DATABASE_DRIVERS = ("asyncpg", "sqlalchemy", "psycopg")
DATABASE_ATTRIBUTES = ("database", "_database")


def files(folder):
    found = (ROOT / folder).rglob("*")
    return [path.relative_to(ROOT) for path in found if path.is_file() and "__pycache__" not in path.parts]


def imported_names(node, package):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        return [f"{module}.{alias.name}" for alias in node.names]
    return []


def uses_of_pool_internals(source, package):
    for node in ast.walk(ast.parse(source)):
        for name in imported_names(node, package):
            inside_pool = name.startswith("forgeway.pool.")
            exported = name.removeprefix("forgeway.pool.") in forgeway.pool.__all__
            if (inside_pool and not exported) or name.startswith(DATABASE_DRIVERS):
                yield name
        if isinstance(node, ast.Attribute) and "pool" in ast.unparse(node.value):
            is_private = node.attr.startswith("_")
            if is_private or node.attr in DATABASE_ATTRIBUTES:
                yield ast.unparse(node)


@pytest.mark.parametrize("folder", [folder for folder in FOLDERS if folder != "migrations"])
def test_source_outside_the_pool_uses_only_what_the_pool_exports(folder):
    found = []
    for path in files(folder):
        if path.suffix == ".py" and not path.is_relative_to("forgeway/pool"):
            package = ".".join(path.parent.parts if folder == "forgeway" else ("forgeway", *path.parent.parts))
            found += [f"{path}: {use}" for use in uses_of_pool_internals((ROOT / path).read_text(), package)]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "from forgeway.pool.calls import NewCall",
        "from ..pool import versions",
        "import forgeway.pool.db",
        "import asyncpg",
        "self._pool._database.fetch(sql)",
        "pool.calls._context",
    ],
)
def test_each_way_into_the_pools_internals_is_noticed(source):
    assert list(uses_of_pool_internals(source, "forgeway.commands"))


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_source_folder_has_more_than_16_loose_files(folder):
    counts = Counter(str(path.parent) for path in files(folder))
    assert {name: count for name, count in counts.items() if count > MAX_LOOSE_FILES} == {}
