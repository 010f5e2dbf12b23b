import gzip
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from forgeway.errors import ForgewayError
from forgeway.gateway.importing.command import import_episodes, read_episodes
from forgeway.gateway.importing.replies import ImportCodec
from tests.support.stack import query
from tests.support.training import save_byte_model

CALL = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": '{"item":"bolt"}'}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "How many bolts, s'il vous plaît?\u2028"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "41", "tool_call_id": "c1"},
    {"role": "assistant", "content": "41."},
]
RECORDS = [{"task": "bolts", "reward": reward, "messages": MESSAGES} for reward in (1, 0.5)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def codec(model):
    return ImportCodec.load(model, template_kwargs={})


@pytest.fixture
def read(codec, tmp_path):
    def read(content, *, tools=None, reward=None):
        path = tmp_path / "shop.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_episodes([path], codec, tools, reward, None))

    return read


@pytest.fixture
def pooled(new_settings, model, tmp_path, database_url):
    """Imports text into a new experiment, and queries it."""
    settings = new_settings({"model": model})

    def run(text, **flags):
        (path := tmp_path / "shop.jsonl").write_text(text)
        import_episodes([path], model=model, experiment=settings.experiment, database_url=database_url, **flags)

    run.sql = lambda sql: [tuple(row.values()) for row in query(database_url, settings.experiment, sql)]
    return run


def test_imported_episodes_read_back_and_importing_them_again_adds_nothing(pooled, codec, capsys):
    pooled(LINES)
    pooled(json.dumps(RECORDS[::-1], indent=1, sort_keys=True))
    assert capsys.readouterr().out.splitlines() == [
        "Imported 2 episodes with 4 calls.",
        "Imported 0 episodes with 0 calls; 2 were in the pool already.",
    ]
    assert pooled.sql("SELECT task, domain, state, reward, num_calls, origin, group_id FROM _episodes ORDER BY 4") == [
        ("bolts", "shop", "scored", reward, 2, "imported", None) for reward in (0.5, 1)
    ]
    assert pooled.sql("SELECT DISTINCT protocol, excluded FROM calls") == [("imported", "imported")]
    [(ids, messages)] = pooled.sql(
        "SELECT DISTINCT prompt_ids(id) || completion_ids, messages(id)::text FROM calls WHERE parent_id IS NOT NULL"
    )
    assert json.loads(messages) == MESSAGES[:-1]
    assert codec.decode(ids).endswith("41<|im_end|>\n<|im_start|>assistant\n41.<|im_end|>")


def test_naming_the_rewards_field_corrects_episodes_that_were_imported_without_it(pooled, capsys, caplog):
    text = json.dumps({"messages": MESSAGES, "score": 0.25})
    pooled(text)
    assert pooled.sql("SELECT reward FROM episodes") == [(1,)]
    pooled(text, reward_field="score")
    assert capsys.readouterr().out.endswith("Corrected the rewards of 1 of those.\n")
    pooled(text)
    assert "1 episodes keep another reward" in caplog.text
    assert pooled.sql("SELECT reward FROM episodes") == [(0.25,)]
    assert pooled.sql("SELECT old_reward, new_reward FROM rescores") == [(1, 0.25)]


def test_an_edited_record_names_the_episode_that_it_leaves_behind(pooled, caplog):
    pooled(LINES)
    pooled(LINES + json.dumps(RECORDS[0] | {"task": "nuts"}))
    assert "earlier import" not in caplog.text
    [(old,)] = pooled.sql("SELECT id FROM episodes WHERE task = 'nuts'")
    pooled(LINES + json.dumps(RECORDS[0] | {"task": "screws"}))
    assert f"1 episodes of an earlier import, such as {old}," in caplog.text


def test_a_record_that_0_1_0_imported_without_its_thinking_is_not_stored_again(pooled, caplog):
    reply = {"role": "assistant", "content": "Hello", "thinking": "Hm."}
    record = {"system": "Be brief.", "messages": [{"role": "user", "content": "Hi"}, reply]}
    old_id = "imported_f1c1ffac19f0ce93c8b125daf2ac1cc3"  # as that release computes it
    pooled(LINES)
    pooled.sql(
        "INSERT INTO _episodes (id, origin, task, domain, state, reward) "
        f"VALUES ('{old_id}', 'imported', 't', 'shop', 'scored', 1)"
    )
    pooled(json.dumps(record))
    assert pooled.sql("SELECT count(*) AS n FROM episodes") == [(3,)]
    assert f"such as {old_id}, stay as release 0.1.0 imported them" in caplog.text


def test_nul_half_an_emoji_and_nan_in_an_unused_field_are_stored(pooled):
    text = "a\0b\ud83d"
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
    pooled(json.dumps({"messages": messages, "task": text, "domain": text, text: text, "cost": float("nan")}))
    assert pooled.sql("SELECT task, reply ->> 'content' AS said FROM episodes, calls") == [("a\ufffdb\ufffd",) * 2]


def test_one_bad_record_keeps_the_good_ones_out_too(pooled):
    pooled(json.dumps(RECORDS[0] | {"task": "earlier"}))
    with pytest.raises(ForgewayError, match="line 3"):
        pooled(LINES + "{}")
    assert pooled.sql("SELECT task FROM episodes") == [("earlier",)]


@pytest.mark.parametrize(
    "content",
    [
        LINES.rstrip(),
        "\n\n" + LINES.replace("\n", "\r\n\r\n"),
        LINES.encode("utf-8-sig"),
        LINES.replace("\n", "\n\ufeff"),
        LINES.encode("utf-16"),
        "".join(json.dumps(record) + "\n" for record in RECORDS).replace(r"\u00ee", "î").encode("cp1252"),
        gzip.compress(LINES.encode(), mtime=0),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        "[" + ",\n".join(map(json.dumps, RECORDS)) + "]",
        json.dumps([{"task_id": "bolts", "reward": one["reward"], "traj": MESSAGES, "info": {}} for one in RECORDS]),
        json.dumps([one | {"messages": json.dumps(MESSAGES), "reward": str(one["reward"])} for one in RECORDS]),
    ],
    ids=range(13),
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert [episode.id for episode in read(content)] == [episode.id for episode in read(LINES)]


@pytest.mark.parametrize("content", [LINES.encode(), gzip.compress(LINES.encode(), mtime=0)], ids=["plain", "gzip"])
def test_a_pipe_reads_as_a_file_does(read, codec, content):
    reader, writer = os.pipe()
    with os.fdopen(reader), os.fdopen(writer, "wb") as sink:
        sink.write(content)
        sink.close()
        piped = list(read_episodes([Path(f"/dev/fd/{reader}")], codec, None, None, None))
    assert [episode.id for episode in piped] == [episode.id for episode in read(LINES)]


def test_a_parquet_table_reads_as_its_rows_do(read):
    table = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(RECORDS), table)
    assert [episode.id for episode in read(table.getvalue())] == [episode.id for episode in read(LINES)]
    with pytest.raises(ForgewayError, match="cannot read"):
        read(table.getvalue()[:-9])


def _with(**changes):
    return LINES + json.dumps(RECORDS[0] | changes)


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
BAD = {
    "is empty": " \n",
    "holds no episodes": "[]",
    "not UTF-8": LINES.encode() + b"\x81",
    "cannot read": gzip.compress(LINES.encode(), mtime=0)[:-20],
    "line 3: it is not JSON": LINES + '{"messages": [',
    "line 1: it is not JSON": "{'messages': []}\n" + LINES,
    "line 4: it is not JSON": '[\n{"messages":\n[]\n}}',
    "line 3: it is nested too deeply": LINES + "[" * 100_000,
    "index 2: it has no messages": json.dumps([*RECORDS, 7]),
    r"line 3: messages\[0\].role": _with(messages=[{"role": "human", "content": "hi"}]),
    r"line 3: messages\[0\] has no content": _with(messages=[{"role": "user", "text": "hi"}, MESSAGES[-1]]),
    "line 3: .* text only": _with(messages=[IMAGE, MESSAGES[-1]]),
    "line 3: .*function_call": _with(messages=[MESSAGES[1], {"role": "assistant", "function_call": CALL["function"]}]),
    "line 3: it has no assistant message": _with(messages=MESSAGES[:2]),
    "line 3: its reward is nan": _with(reward=float("nan")),
    "line 3: its reward is 'good'": _with(reward="good"),
    "line 3: it has no reward, though others have": _with(reward=None),
    "line 10: .*\n  and perhaps more$": "{}\n" * 1000,
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(read, message):
    with pytest.raises(ForgewayError, match=message):
        read(BAD[message])


def test_demonstrations_get_reward_1_a_task_from_their_opening_and_the_given_tools(read):
    tools = [{"type": "function", "function": {"name": "stock"}}]
    other = [*MESSAGES[:-1], {"role": "assistant", "content": "Forty-one."}]
    first, second = read(f"{json.dumps(MESSAGES)}\n{json.dumps({'messages': other, 'trial': 3})}", tools=tools)
    assert (first.reward, first.calls[0].tools, second.metadata) == (1, tools, {"trial": 3})
    assert first.task == second.task
    assert [episode.reward for episode in read(_with(reward=None), reward=0.0)] == [1, 0.5, 0]


def test_the_command_needs_no_torch_and_names_a_missing_file(model, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from forgeway.cli import main; main()"
    command = [sys.executable, "-c", script, "import", "absent.jsonl", "--model", model]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "error: cannot read absent.jsonl: No such file or directory\n")
    assert not list(Path(tmp_path).iterdir())
