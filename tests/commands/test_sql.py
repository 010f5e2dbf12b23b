"""`forgeway sql`, `forgeway show`, and docs/reference/sql.md."""

import csv
import io
import json
import re
import sys

import pytest

from forgeway.commands import sql
from tests.support.small_run import (
    DOCS,
    FORMULA,
    SCRIPT,
    blocks,
    complaint,
    documented_commands,
    output,
    small_run,
)
from tests.support.stack import rows, run_command

PAGE = (DOCS / "reference/sql.md").read_text()
QUERIES = dict(re.findall(r"^### ([^\n]*\?)\n.*?^```sql\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
VIEWS = ("groups", "episodes", "calls", "steps", "versions")


@pytest.fixture
def run(new_settings):
    return small_run(new_settings)


def ask(run, query):
    return json.loads(output(run, "sql", "--format", "json", query))


def documented(title):
    section = PAGE.partition(f"# `{title}`\n")[2].partition("\n#")[0]
    return {name for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for name in re.findall(r"\w+", cell)}


def test_every_query_of_the_manual_finds_rows_in_a_real_run(run):
    assert len(QUERIES) == len(blocks("reference/sql.md", "sql")) >= 12
    for question, query in QUERIES.items():
        assert ask(run, query.replace('"baseline"', f'"{run.db_schema}"')), question


def test_the_queries_of_the_manual_give_the_right_answers(run):
    assert ask(run, QUERIES["Which tasks were never solved?"]) == [{"task": "never-solved", "attempts": 2}]
    assert ask(run, QUERIES["Which are the worst episodes?"])[0]["reward"] == -1
    assert ask(run, QUERIES["Why were calls excluded?"]) == [{"excluded": "eval", "calls": 8}]
    assert ask(run, QUERIES["How often do tools fail, by version?"]) == [
        {"version": 0, "results": 13, "errors": 7},
        {"version": 2, "results": 2, "errors": 0},
    ]


def test_the_commands_of_the_manual_run(run):
    *queries, bare = documented_commands("reference/sql.md")
    assert all(len(output(run, *arguments).splitlines()) > 2 for arguments in queries)
    psql = run_command(*bare, settings=run, input="SELECT 'steps: ' || count(*) FROM steps;")
    assert "steps: 2" in psql.stdout, psql.stderr


def test_every_public_column_has_a_comment_and_is_in_the_manual(run):
    columns = rows(
        run,
        """SELECT relname, attname, col_description(attrelid, attnum) AS comment
           FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
           WHERE relnamespace = current_schema()::regnamespace AND relkind = 'v' AND relname !~ '^_'""",
    )
    assert {column["relname"] for column in columns} >= set(VIEWS)
    assert [column for column in columns if not column["comment"]] == []
    listed = {view: names.split(", ") for view, names in re.findall(r"^\| `(\w+)` \| `(.*)` \|$", PAGE, re.MULTILINE)}
    assert [column for column in columns if column["attname"] not in listed.get(column["relname"], ())] == []


def test_the_manual_lists_every_state_reason_and_metric(run):
    checks = rows(
        run,
        """SELECT conrelid::regclass::text AS owner, pg_get_constraintdef(oid) AS rule FROM pg_constraint
           WHERE connamespace = current_schema()::regnamespace
             AND conname IN ('_groups_state_check', '_episodes_state_check')""",
    )
    assert len(checks) == 2
    for check in checks:
        assert set(re.findall(r"'(\w+)'", check["rule"])) == documented(f"{check['owner'][1:]}.state")
    assert set(ask(run, "SELECT metrics FROM steps")[0]["metrics"]) <= documented("steps.metrics")

    # The other columns have no constraint, so their values are read from the code that writes them.
    folders = [DOCS.parent / name for name in ("forgeway", "gateway")]
    source = "\n".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    for column, pattern in {
        "groups.drop_reason": r"""(?:drop_group\(.*, "|drop_reason ==? ['"])(\w+)""",
        "calls.excluded": r"""(?:excluded(?: =|=| = refusal,| or) |Plan\(.*?, )['"](\w+)""",
        "calls.fork_reason": r"""(?:\bFork\(|fork_reason=|fork_detail = )"(\w+)""",
        "versions.state": r"UPDATE _versions SET state = '(\w+)",
    }.items():
        written = set(re.findall(pattern, source))
        assert written and written <= documented(column), column


def test_a_csv_cell_that_starts_like_a_formula_stays_text(run):
    query = "SELECT task, -1.5 AS \"=n\", '@a' AS a, ' +1' AS b, E'x,\"\\ny' AS c FROM groups WHERE task ^@ '='"
    table = list(csv.reader(io.StringIO(output(run, "sql", "--format", "csv", query))))
    assert table == [["task", "'=n", "a", "b", "c"], [f"'{FORMULA}", "-1.5", "'@a", "' +1", 'x,"\ny']]


def test_json_output_is_valid_for_every_type(run):
    query = """SELECT 'NaN'::real AS a, 'NaN' AS a, 2::numeric AS n, '{"k": [1]}'::jsonb AS j, '{1,2}'::int[] AS l,
                      DATE '2020-01-02' AS d, NULL AS z"""
    assert ask(run, query) == [
        {"a": None, "a_2": "NaN", "n": 2, "j": {"k": [1]}, "l": [1, 2], "d": "2020-01-02", "z": None}
    ]
    assert ask(run, "SELECT 1 WHERE false") == []


def test_a_table_shows_markup_and_escape_sequences_as_text(run):
    assert r"[bold]\x1b[31m" in output(run, "sql", r"SELECT E'[bold]\x1b[31m' AS text")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("DELETE FROM _calls", "may only read"),
        ("SELECT 1; DELETE FROM _calls", "multiple commands"),
        ("SELECT * FROM episode", '"episode" does not exist'),
        ("SELECT $1::int", "expects 1 argument"),
    ],
)
def test_a_bad_query_is_explained_and_changes_nothing(run, query, message):
    assert message in complaint(run, "sql", query)
    assert ask(run, "SELECT count(*) FROM calls") == [{"count": 31}]


def test_show_gives_the_reward_the_fork_and_the_transcript_by_any_id(run):
    (fork,) = ask(run, "SELECT id, episode_id FROM calls WHERE fork_reason IS NOT NULL")
    shown = output(run, "show", fork["episode_id"])
    assert shown == output(run, "show", fork["id"])
    for part in (
        "reward -1",
        "manners reward -0.25",
        "new branch (history_edited)",
        "now has 'cils?",
        SCRIPT,
        "Still none.",
    ):
        assert part in shown
    assert "\x1b" not in shown


def test_show_lists_a_group_with_its_best_episode_first(run):
    (group,) = ask(run, "SELECT id FROM groups WHERE task ^@ '='")
    outcomes = re.findall(r"calls, (.*)", output(run, "show", group["id"]))
    assert outcomes == ["reward 1", "reward 0", "failed: the sandbox did not start"]


def test_show_names_an_unknown_id(run):
    assert "has no episode, call or group 'nothing'" in complaint(run, "show", "nothing")


@pytest.mark.parametrize("format", ["table", "csv", "json"])
async def test_no_format_sends_a_control_character_to_a_terminal(format, capsys, monkeypatch):
    text = "\x1b]0;title\x07 \x9b2J \x7f"

    async def printed(terminal):
        async def one_row():
            yield text, {"key": text}

        monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
        await getattr(sql, f"_print_{format}")([text, "json"], one_row())
        return capsys.readouterr().out

    monkeypatch.setenv("TERM", "dumb")  # so that the table's own header is not bold
    assert not re.search("[\x07\x1b\x7f\x9b]", await printed(terminal=True))
    piped = await printed(terminal=False)
    if format == "csv":
        assert list(csv.reader(io.StringIO(piped)))[1][0] == text
    if format == "json":
        assert json.loads(piped) == [{text: text, "json": {"key": text}}]
