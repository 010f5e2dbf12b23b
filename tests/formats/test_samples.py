import gzip
import json
import shutil

import asyncpg
import pytest

from forgeway import __version__
from forgeway.pool import open_pool
from tests.formats.sample import HISTORY, SAMPLES, SETTINGS, read_public
from tests.support.in_process import chat, gateway_here
from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import make_settings, rows
from tests.support.training import new_learner, run_trainer


@pytest.mark.parametrize("release", sorted({__version__, *(folder.name for folder in SAMPLES.iterdir())}))
async def test_a_releases_database_and_checkpoint_open_and_the_run_goes_on(
    release, database_url, tmp_path, monkeypatch
):
    home = shutil.copytree(SAMPLES / release, tmp_path / "home")
    monkeypatch.chdir(home)
    dump = gzip.decompress((home / "pool.sql.gz").read_bytes()).decode()
    connection = await asyncpg.connect(database_url)
    await connection.execute(f"DROP SCHEMA IF EXISTS sample CASCADE; {dump}")
    await connection.close()

    with ScriptedEngine("model") as engine:
        settings = make_settings(SETTINGS | {"home": home, "database_url": database_url, "engine.urls": [engine.url]})
        async with open_pool(settings) as pool:
            now, version = await read_public(pool), await pool.versions.newest()
        for sql, then in json.loads(gzip.decompress((home / "public.json.gz").read_bytes())).items():
            assert [{column: row[column] for column in then[0]} for row in now[sql]] == then  # columns may be added
        probe = new_learner(settings, version.path).snapshot()
        assert probe.logprobs == pytest.approx(version.probe.logprobs, abs=1e-4)
        assert probe.logprobs != pytest.approx(version.probe.base_logprobs, abs=1e-3)

        async with gateway_here(settings) as http:
            reply = (await chat(http, HISTORY, "/e/open/v1")).json()
            with_ban = await chat(http, HISTORY, "/e/other/v1", bad_words=["no"])
            as_json = await chat(http, HISTORY, "/e/json/v1", response_format={"type": "json_object"}, temperature=0)
    if release == "0.1.0":  # it served that field, so its experiments still do
        [call] = rows(settings, "SELECT sampling FROM calls WHERE id = $1", with_ban.json()["id"])
        assert call["sampling"]["asked"] == {"bad_words": True}
        # It never trained under a schema, and so served such calls as they were asked for.
        [call] = rows(settings, "SELECT excluded, sampling FROM calls WHERE id = $1", as_json.json()["id"])
        assert (call["excluded"], call["sampling"]["temperature"]) == ("grammar", 0)
        assert call["sampling"]["structured_outputs"] == {"json": {"type": "object"}}
    assert rows(settings, "SELECT parent_id FROM calls WHERE id = $1", reply["id"])[0]["parent_id"] is not None
    await run_trainer(settings, max_steps=2)
    assert rows(settings, "SELECT step FROM groups ORDER BY position") == [{"step": 1}, {"step": 2}]
    assert rows(settings, "SELECT path FROM versions WHERE version = 1") == [{"path": version.path}]
    assert rows(settings, "SELECT parent FROM _versions WHERE version = 2") == [{"parent": 1}]
