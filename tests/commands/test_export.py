"""`forgeway export episodes`."""

import json
import tracemalloc

import datasets
import pytest

from forgeway.commands.export import files as export_files
from forgeway.commands.export.command import write_episodes
from forgeway.pool import Selection
from tests.support.pool import add_call, score_ungrouped
from tests.support.small_run import complaint, documented_commands, output, small_run
from tests.support.stack import rows

SCORED = 15


@pytest.fixture
def run(new_settings):
    return small_run(new_settings)


def export(run, folder, *flags):
    output(run, "export", "episodes", "--to", folder / "out.jsonl", *flags)
    return read(folder / "out.jsonl")


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def load(path, **options):
    kind = "parquet" if path.suffix == ".parquet" else "json"
    reader = datasets.Dataset.from_parquet if kind == "parquet" else datasets.Dataset.from_json
    return reader(str(path), cache_dir=str(path.parent / "cache"), **options)


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.parquet"])
def test_an_export_loads_in_datasets_and_imports_again(run, new_settings, tmp_path, name):
    output(run, "export", "episodes", "--to", tmp_path / name, "--tokens")
    loaded = load(tmp_path / name)
    assert len(loaded) == SCORED + 1
    assert loaded[0]["messages"][2]["tool_calls"][0]["function"]["name"] == "stock"

    other = new_settings({"model": run.model})
    output(other, "import", tmp_path / name)
    facts = """SELECT task, domain, reward, subject, reply ->> 'content' AS text, reply ->> 'reasoning_content' AS thought,
                      reply #>> '{tool_calls,0,function,name}' AS tool, e.metadata -> 'tests_passed' AS passed,
                      jsonb_array_length(messages(c.id)) AS messages
               FROM episodes e JOIN calls c ON c.episode_id = e.id ORDER BY 1, 2, 3, 4, 5, 6, 7, 8, 9"""
    assert rows(other, facts) == rows(run, facts)


def test_tokens_are_what_the_engine_read_and_sampled_and_each_counts_once(run, tmp_path):
    exported = export(run, tmp_path, "--tokens")
    sampled = [
        (row["episode_id"], row["input_ids"][: at + 1], row["logprobs"][at], row["advantages"][at])
        for row in exported
        for at, counts in enumerate(row["loss_mask"])
        if counts
    ]
    stored = [
        (call["episode_id"], call["prompt"] + call["completion_ids"][: at + 1], logprob, call["advantage"] or 0)
        for call in rows(run, "SELECT *, prompt_ids(id) AS prompt FROM calls")
        for at, logprob in enumerate(call["logprobs"])
    ]
    assert sorted(sampled) == sorted(stored)


def test_a_fork_is_a_row_of_its_own_in_which_earlier_replies_do_not_count(run, tmp_path):
    first, second = export(run, tmp_path, "--max-reward", "-1")
    assert [message["weight"] for message in first["messages"] if "weight" in message] == [1, 1]
    assert [message["weight"] for message in second["messages"] if "weight" in message] == [0, 0, 1]
    assert first["messages"][2]["reasoning_content"] == "Look it up."
    assert first["messages"][3]["content"].endswith("NUL \x00 half \ufffd")
    assert (second["branch"], second["messages"][1]["content"]) == (1, "How many pencils?")


async def test_siblings_share_a_reply_once_and_an_undelivered_reply_is_left_out(pool, tmp_path):
    root = await add_call(pool, "e", task="t")
    child = {"parent_id": root, "base_id": root, "base_tokens": 5, "base_messages": 1, "tools": None}
    child["new_messages"] = [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "More"}]
    for delivered in (True, False, True):
        await add_call(pool, "e", delivered=delivered, **child)
    assert await write_episodes(pool.settings, Selection(), tmp_path / "out.jsonl", tokens=True) == (1, 2)
    assert [row["loss_mask"] for row in read(tmp_path / "out.jsonl")] == [
        [0, 0, 0, 1, 1, 0, 0, 0, 1, 1],
        [0, 0, 0, 0, 0, 0, 0, 0, 1, 1],
    ]


@pytest.mark.parametrize(
    ("flags", "episodes"),
    [
        ("--split eval", 4),
        ("--domain sums --min-reward 0.5", 3),
        ("--task pens --task sum", 4),
        ("--min-version 1", 2),
        ("--state scored --state failed", SCORED),
    ],
)
def test_filters_choose_the_episodes(run, tmp_path, flags, episodes):
    assert len({row["episode_id"] for row in export(run, tmp_path, *flags.split())}) == episodes


async def test_a_large_file_loads_though_tools_first_appear_near_its_end(pool, tmp_path):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    late = {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]}
    for task in "abc":
        await score_ungrouped(pool, task, 1.0, new_messages=[{"role": "user", "content": "x" * 20_000}])
    await score_ungrouped(pool, "late", 0.5, reply=late, subject="someone", tools=[{"type": "function"}])
    await write_episodes(pool.settings, Selection(), tmp_path / "out.jsonl", tokens=False)
    loaded = load(tmp_path / "out.jsonl", chunksize=1 << 14)
    assert loaded[3]["messages"][1]["tool_calls"] == [call]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
async def test_memory_does_not_grow_with_the_pool(pool, tmp_path, monkeypatch, name):
    monkeypatch.setattr(export_files, "ROW_GROUP_BYTES", 1 << 18)
    peaks = []
    for more in (1, 9, 90):  # the first round pays for imports
        for _ in range(more):
            await add_call(
                pool, f"e{len(peaks)}-{_}", task="t", new_messages=[{"role": "user", "content": "x" * 100_000}]
            )
        tracemalloc.start()
        await write_episodes(pool.settings, Selection(), tmp_path / name, tokens=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]


def test_a_failed_export_says_why_and_leaves_the_old_file(run, tmp_path):
    old = tmp_path / "out.parquet"
    old.write_text("old")
    assert "no scored episode" in complaint(run, "export", "episodes", "--to", old, "--domain", "none")
    assert "use .jsonl" in complaint(run, "export", "episodes", "--to", tmp_path / "out.csv")
    assert "cannot write" in complaint(run, "export", "episodes", "--to", old / "out.jsonl")
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(old, "old")]


def test_the_commands_of_the_manual_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments in documented_commands("guides/export.md"):
        output(run, *arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "best.parquet", "episodes.jsonl", "model"]
