import codecs
import contextlib
import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from forgeway import ForgewayError, textfiles
from forgeway.adapters.launcher.tasks import files as module
from forgeway.adapters.launcher.tasks.files import read_task_file
from forgeway.adapters.launcher.tasks.sources import read_sources

ROWS = [
    {"id": "a", "prompt": 'Say "Grüße", twice;\nthen {stop} $(now)', "answer": "1"},
    {"id": "b", "prompt": "Café?", "answer": "2"},
]


def table(rows=ROWS, delimiter=",", header=None):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header or rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), file)
    return file.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


JSONL = as_jsonl(ROWS)
SAVED = {
    "clean.csv": table().encode(),
    "mark.csv": table().encode("utf-8-sig"),
    "crlf.csv": table().replace("\n", "\r\n").encode(),
    "cr.csv": table().replace("\n", "\r").encode(),
    "semicolons.csv": table(delimiter=";").encode(),
    "hint.csv": ("sep=;\n" + table(delimiter=";")).encode(),
    "case.csv": table(header=["ID", " Prompt ", "ANSWER"]).encode(),
    "title.csv": ('My "prompt" list,,\n,,\n' + table()).encode(),
    "empty-rows.csv": table().replace("\nb,", "\n\n,,\n  \nb,").encode() + b",,\n\n",
    "joined.csv": (table(ROWS[:1]) + "\ufeff" + table(ROWS[1:])).encode(),
    "index.csv": table([{"": n, **row} for n, row in enumerate(ROWS)]).encode(),
    "excel.csv": table().encode("cp1252"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "clean.jsonl": JSONL.encode(),
    "windows.jsonl": codecs.BOM_UTF8 + JSONL.replace("\n", "\r\n\r\n").encode(),
    "case.jsonl": JSONL.replace('"prompt"', '"Prompt"').encode(),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"name": "mine", "tasks": ROWS}, indent=2).encode(),
    "lines.json": JSONL.encode(),
    "zipped.jsonl": gzip.compress(JSONL.encode(), mtime=0),
    "table.parquet": as_parquet(ROWS),
}


def read(folder, name, content):
    path = folder / f"tasks.{name.rpartition('.')[2]}"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_task_file(path).tasks


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, name):
    tasks = read(tmp_path, name, SAVED[name])
    assert [task.row for task in tasks] == ROWS
    assert [(task.id, task.domain, task.prompt) for task in tasks] == [(r["id"], "tasks", r["prompt"]) for r in ROWS]
    assert [task.key for task in tasks] == [task.key for task in read(tmp_path, "jsonl", JSONL)]


@pytest.mark.parametrize(
    ("ending", "content", "message"),
    [
        ("jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: it is not JSON"),
        (
            "jsonl",
            '{"prompt": "a"}\n{"question": "b"}',
            "line 2: `prompt` is missing or empty (the row has 'question')",
        ),
        ("jsonl", '{"prompt": ["a"]}', "line 1: `prompt` must be text"),
        ("jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' appears twice"),
        ("jsonl", '{"prompt": "a\\u0000"}', "line 1: `prompt` holds a NUL"),
        ("jsonl", '{"prompt": "a\\ud83d"}', "line 1: `prompt` holds half an emoji"),
        ("jsonl", '{"prompt": "a", "env": {"FORGE_API_KEY": "x"}}', "line 1: 'FORGE_API_KEY' in `env`"),
        ("jsonl", '{"prompt": "a", "id": {}}', "line 1: `id` must be text or a number"),
        ("jsonl", '{"a":' * 5000, "line 1: it is nested too deeply"),
        ("jsonl", "\n", "has no task"),
        ("json", '[\n {"prompt": "a"},\n "b"\n]', "line 3: a task must be an object"),
        ("json", '{"tasks": [\n {"prompt": "a"},\n {"prompt": " "}\n]}', "line 3: `prompt` is missing"),
        ("json", '[\n {"prompt": "a"}\n', "line 3: it is not JSON"),
        ("csv", 'Title\nid,prompt\n1,"a\nb"\n2,\n', "line 5: `prompt` is missing"),
        ("csv", "id,prompt\n1,Hello, world\n", "line 2: there are more cells than the header has"),
        ("csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quote is not closed"),
        ("csv", "id,question\n1,a\n", "no header names a `prompt` column"),
        ("csv", "prompt,Prompt\na,b\n", "line 1: two columns are named 'prompt'"),
        ("csv", "prompt,env\na,LEVEL=3\n", "line 2: `env` must be an object"),
        ("csv", "prompt\nこんにちは、世界\n".encode("shift_jis"), "is not UTF-8 text"),
        ("csv", "prompt\na\n".encode("utf-16-le"), "line 1: the file starts with a NUL"),
        ("xlsx", b"PK\x03\x04", "save it as CSV"),
        ("jsonl", '{"prompt": []}', "line 1: `prompt` is missing or empty"),
        ("jsonl", '{"prompt": [{"role": "human", "content": "a"}]}', "line 1: `prompt[0]` needs a `role`"),
        ("jsonl", '{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "a `content` of text only"),
        ("jsonl", '{"prompt": [{"role": "assistant", "content": "22"}]}', "ends in the assistant's reply"),
        ("parquet", as_parquet([{"prompt": "a"}, {"question": "b"}]), "index 1: `prompt` is missing"),
        ("parquet", as_parquet(ROWS)[:-9], "cannot read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_reported_by_its_line(tmp_path, ending, content, message):
    with pytest.raises(ForgewayError) as caught:
        read(tmp_path, ending, content)
    assert message in str(caught.value)
    assert str(tmp_path) in str(caught.value)


def test_several_bad_rows_are_reported_at_once(tmp_path):
    with pytest.raises(ForgewayError, match=r"(?s)line 1:.*line 3:"):
        read(tmp_path, "jsonl", '{}\n{"prompt": "a"}\n{}\n')


def test_a_single_column_keeps_its_commas(tmp_path):
    assert [task.prompt for task in read(tmp_path, "csv", 'prompt\nHi, you\n"a; b"\n')] == ["Hi, you", "a; b"]


def test_rows_without_an_id_keep_theirs_when_the_file_is_reordered(tmp_path):
    before = read(tmp_path, "csv", "prompt\na\nb\na\n")
    after = read(tmp_path, "csv", "prompt\nnew\nb\na\na\n")
    assert len({task.id for task in before}) == 3
    assert {(task.id, task.prompt) for task in before} < {(task.id, task.prompt) for task in after}


def test_files_take_weights_and_may_not_repeat_a_task(tmp_path):
    (tmp_path / "a:b.jsonl").write_text(JSONL)
    name = str(tmp_path / "a:b.jsonl")
    assert [read_sources([argument])[0].weight for argument in (name, f"{name}:0.5")] == [None, 0.5]
    for weight in ("0", "-1", "nan", "heavy"):
        with pytest.raises(ForgewayError, match="must be a number above 0"):
            read_sources([f"{name}:{weight}"])
    with pytest.raises(ForgewayError, match=r"the task 'a' .* is also at .* line 1"):
        read_sources([name, name])


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(module.MAX_FILE_BYTES + 1)
    with pytest.raises(ForgewayError, match="over 1 GiB"):
        read_task_file(tmp_path / "huge.jsonl")


PROMPTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r") | st.sampled_from('",;\t|\n'), max_size=20)


@settings(max_examples=60)
@given(prompts=st.lists(PROMPTS.filter(str.strip), min_size=1, max_size=3), delimiter=st.sampled_from(",;\t|"))
def test_any_prompt_survives_every_format(tmp_path, prompts, delimiter):
    rows = [{"prompt": prompt, "id": str(n)} for n, prompt in enumerate(prompts)]
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for ending, text in (("csv", table(rows, delimiter)), ("json", json.dumps(rows)), ("jsonl", lines)):
        assert [task.prompt for task in read(tmp_path, ending, text)] == prompts


@settings(max_examples=200)
@given(
    name=st.sampled_from(sorted(SAVED)),
    at=st.integers(0, 200),
    cut=st.integers(0, 30),
    junk=st.binary(max_size=6)
    | st.sampled_from([b'"', b"[", b"]", b"{", b"}", b",", b"\n", b"\0", b"\\", b"9" * 5000]),
)
def test_a_damaged_file_gives_tasks_or_a_message(tmp_path, name, at, cut, junk):
    with contextlib.suppress(ForgewayError):
        tasks = read(tmp_path, name, SAVED[name][:at] + junk + SAVED[name][at + cut :])
        assert all(task.prompt.strip().encode() and "\0" not in task.prompt for task in tasks)


def test_verls_parquet_gives_the_tasks_of_the_same_rows_in_jsonl(tmp_path, caplog):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": question}],
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": extra,
        }
        for question, answer, extra in [("1 + 1?", "2", {"index": 0}), ("2 + 2?", "4", {"answer": "It is 4."})]
    ]
    tasks = read(tmp_path, "parquet", as_parquet(rows))
    assert [(task.prompt, task.row) for task in tasks] == [("1 + 1?", rows[0]), ("2 + 2?", rows[1])]
    assert [task.key for task in tasks] == [task.key for task in read(tmp_path, "jsonl", as_jsonl(rows))]
    assert not caplog.messages


def test_a_prompt_of_several_messages_is_joined_with_a_warning_and_keeps_only_their_chat_fields(tmp_path, caplog):
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "1 + 1?"}
    shots = [user, {"role": "Assistant ", "content": "2"}, {"role": "user", "content": [{"text": "2 + 2?"}]}]
    first, second = read(tmp_path, "jsonl", as_jsonl([{"prompt": [system, user | {"gold": 2}]}, {"prompt": shots}]))
    assert (first.prompt, first.messages) == ("Be brief.\n\n1 + 1?", [system, user])
    assert second.prompt == "user: 1 + 1?\n\nassistant: 2\n\nuser: 2 + 2?"
    (warning,) = caplog.messages
    assert "line 1 is the first prompt with several messages" in warning


def test_a_gzipped_file_has_the_domain_of_the_plain_one(tmp_path):
    (tmp_path / "sums.csv.gz").write_bytes(gzip.compress(table().encode()))
    assert [task.domain for task in read_task_file(tmp_path / "sums.csv.gz").tasks] == ["sums", "sums"]


def test_windows_1252_with_curly_quotes_is_read(tmp_path):
    assert [task.prompt for task in read(tmp_path, "csv", "prompt\n“Spaß”\n".encode("cp1252"))] == ["“Spaß”"]


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("title.csv", "the header is on line 3, and the text above it is skipped"),
        ("index.csv", "column 1 has no header and is skipped"),
        ("wrapped.json", "without the fields beside it: ['name']"),
    ],
)
def test_what_is_in_no_row_is_named(tmp_path, caplog, name, warning):
    read(tmp_path, name, SAVED[name])
    (message,) = caplog.messages
    assert warning in message


@pytest.mark.parametrize("ending", ["jsonl", "json", "csv"])
def test_memory_follows_the_rows_and_not_the_file(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(textfiles, "_BATCH_BYTES", 2**14)
    # One emoji would make a string of the whole file take four bytes for each character.
    rows = [{"prompt": "😀"}, *({"prompt": f"{n} " + "word " * 4000} for n in range(200))]
    text = {"jsonl": as_jsonl(rows), "json": json.dumps(rows, indent=1, ensure_ascii=False), "csv": table(rows)}[ending]
    content = text.encode()
    read(tmp_path, "jsonl", JSONL)  # pays for imports
    tracemalloc.start()
    try:
        assert len(read(tmp_path, ending, content)) == len(rows)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.3 * len(content)
