import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch

from forgeway.pool import open_pool
from forgeway.pool.db.binaries import find_binaries
from tests.support.stack import environment_of, make_settings, query
from tests.support.training import add_group, random_group, run_trainer, save_byte_model, saved_weights

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/guides/data.md"


def follow(words, settings):
    """Run the page's block that holds these words, in the folder above the home."""
    [block] = [block for block in re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL) if words in block]
    path = os.pathsep.join([str(Path(sys.executable).parent), str(find_binaries()), os.environ["PATH"]])
    options = {"cwd": settings.home.parent, "env": environment_of(settings, PATH=path)}
    done = subprocess.run(["sh", "-ec", block], capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, "")


async def after_step(settings, step):
    await run_trainer(settings, max_steps=step)
    async with open_pool(settings) as pool:
        path = (await pool.versions.newest()).path
    assert Path(path).is_relative_to(settings.home)
    return saved_weights(path)


@pytest.mark.parametrize("embedded", [True, False])
async def test_a_backup_restored_elsewhere_trains_on_to_the_same_weights(embedded, database_url, tmp_path):
    model = save_byte_model(tmp_path / "model")

    def place(name):
        (tmp_path / name).mkdir()
        values = {"model": model, "home": tmp_path / name / ".forgeway", "train.groups_per_step": 1}
        if not embedded:
            query(database_url, "public", f"CREATE DATABASE {(database := f'd{uuid.uuid4().hex}')}")
            values["database_url"] = database_url.replace("/postgres?", f"/{database}?")
        return make_settings(values)

    old, new = place("old"), place("new")
    async with open_pool(old) as pool:
        for seed in (1, 2):
            await add_group(pool, random_group(seed))
        await after_step(old, 1)
    follow("-cf home.tar" if embedded else "pg_dump", old)
    expected = await after_step(old, 2)
    shutil.rmtree(old.home)
    shutil.copytree(old.home.parent, new.home.parent, dirs_exist_ok=True)

    follow("-xf home.tar" if embedded else "pg_restore", new)
    assert torch.equal(await after_step(new, 2), expected)


async def test_the_pages_other_commands_run(pool):
    follow("forgeway prune --max-size", pool.settings)
    follow("forgeway analyst ada --remove", pool.settings)
