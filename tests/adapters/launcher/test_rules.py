"""The launcher's pure parts: commands, the reward file, the schedule, resuming and the intervals."""

import random
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forgeway.adapters.launcher.program.argv import fill_placeholders, resolve_hook_programs, resolve_programs
from forgeway.adapters.launcher.resume import GroupRecord, ResumeState
from forgeway.adapters.launcher.tasks.files import Task, TaskFile
from forgeway.adapters.launcher.tasks.schedule import ScheduledTask, schedule
from forgeway.adapters.verdict import Verdict, read_reward_file
from forgeway.intervals import compare, estimate, t_quantile


def test_placeholders_are_replaced_once_and_other_braces_stay():
    values = {"prompt": r"{workdir} \1 {x}", "workdir": "/w"}
    assert fill_placeholders(["-p={prompt}", "{workdir}/{other}"], values) == [r"-p={workdir} \1 {x}", "/w/{other}"]


@pytest.mark.parametrize(
    ("typed", "run"),
    [
        ("./x.sh a", "'@/x.sh' a"),
        ("A=1 python3 -u x.sh && ./x.sh|sh 'x.sh'", "A=1 python3 -u '@/x.sh' && '@/x.sh'|sh '@/x.sh'"),
        ("rm ./x.sh; cp y ./x.sh > ./x.sh", "rm ./x.sh; cp y ./x.sh > ./x.sh"),
        ("echo 'a; ./x.sh' \"$B\"; ./made-by-the-agent", "echo 'a; ./x.sh' \"$B\"; ./made-by-the-agent"),
        ("if timeout 60 ./x.sh; then rm ./x.sh; fi", "if timeout 60 '@/x.sh'; then rm ./x.sh; fi"),
        ("python -m pytest x.sh", "python -m pytest x.sh"),
    ],
)
def test_only_the_programs_that_a_hook_executes_get_absolute_paths(tmp_path, typed, run):
    start = tmp_path / "my folder"
    start.mkdir()
    (start / "x.sh").touch()
    assert resolve_hook_programs(typed, start) == run.replace("@", str(start))
    assert resolve_programs(["node", "x.sh", "x.sh", "y" * 5000], start) == [
        "node",
        f"{start}/x.sh",
        "x.sh",
        "y" * 5000,
    ]


@pytest.mark.parametrize(
    ("content", "verdict"),
    [
        (b"0.25\r\n", Verdict(reward=0.25)),
        (b".5", Verdict(reward=0.5)),
        ("0.5\r\n".encode("utf-16"), Verdict(reward=0.5)),
        (b'\xef\xbb\xbf{"reward": -1, "metadata": {"n": NaN}}', Verdict(reward=-1, metadata={"n": None})),
        (b'{"reward": 1, "error": null}', Verdict(reward=1)),
        (b'{"error": "no sandbox"}', Verdict(error="no sandbox")),
    ],
)
def test_a_reward_file_holds_a_number_a_reward_or_an_error(tmp_path, content, verdict):
    (tmp_path / "reward").write_bytes(content)
    assert read_reward_file(tmp_path / "reward") == verdict


@pytest.mark.parametrize(
    "content", ["", "nan", "1e999", "0,5", "passed", '{"score": 1}', "[" * 9999, "1" * 70_000], ids=len
)
def test_a_reward_file_that_makes_no_sense_is_an_error_not_a_zero(tmp_path, content):
    (tmp_path / "reward").write_text(content)
    assert "FORGE_REWARD_FILE" in read_reward_file(tmp_path / "reward").error


def task_file(name, count, weight=None, domains=None):
    tasks = [
        Task(id=str(n), domain=domains[n] if domains else name, prompt="p", env={}, row={}, key=f"{name}{n}", where="")
        for n in range(count)
    ]
    return TaskFile(path=Path(name), weight=weight, tasks=tasks)


@settings(max_examples=50)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 9), st.sampled_from([None, 0.3, 1, 2.5])), min_size=1, max_size=3),
    epochs=st.integers(1, 3),
)
def test_every_task_is_scheduled_exactly_once_in_each_epoch(shapes, epochs):
    files = [task_file(name, *shape) for name, shape in zip("abc", shapes, strict=False)]
    taken = Counter((scheduled.task.key, scheduled.epoch) for scheduled in schedule(files, epochs))
    wanted = {(task.key, epoch) for file in files for task in file.tasks for epoch in range(1, epochs + 1)}
    assert set(taken.values()) == {1}
    assert wanted <= set(taken)
    assert wanted == set(taken) or any(file.weight for file in files)


@pytest.mark.parametrize(
    "files",
    [
        [task_file("a", 20, 3), task_file("b", 20, 1)],
        [task_file("a", 60), task_file("b", 20)],
        [task_file("sorted", 80, domains="a" * 60 + "b" * 20)],
    ],
    ids=["weights", "sizes", "one file"],
)
def test_every_batch_is_a_mix_in_the_right_shares(files):
    domains = "".join(scheduled.task.domain for scheduled in schedule(files, 1))
    assert len(domains) == 80
    assert {domains[at : at + 4].count("b") for at in range(0, 80, 4)} == {1}


def record(state="dropped", drop_reason="no_signal", **fields):
    known = {"id": "g", "domain": "a", "start": 1, "row": "a0", "epoch": 1, "attempt": 1, "rewards": [1, 1]}
    return GroupRecord(state=state, drop_reason=drop_reason, **{**known, "errors": 0, "open_episodes": [], **fields})


def scheduled(epoch=1):
    return ScheduledTask(task_file("a", 1).tasks[0], epoch)


@pytest.mark.parametrize(
    ("group", "done"),
    [
        (record("trained", None, errors=3), True),
        (record("finished", None), True),
        (record(), True),
        (record(errors=1), False),
        (record(drop_reason="too_few", errors=2), False),
        (record(drop_reason="abandoned"), False),
    ],
)
def test_a_task_is_retried_only_if_its_group_was_lost_to_errors_or_a_rollback(group, done):
    progress = ResumeState("run", [group], restart=False)
    assert progress.is_done(scheduled()) == done
    assert progress.metadata(scheduled())["attempt"] == 2
    assert not ResumeState("run", [group], restart=True).is_done(scheduled())


def test_a_task_with_equal_rewards_rests_and_is_then_scheduled_again():
    progress = ResumeState("run", [record()], restart=False)
    assert [progress.rests(scheduled(epoch), 2) for epoch in (2, 3, 4)] == [True, True, False]
    assert not progress.rests(scheduled(2), 0)
    assert not ResumeState("run", [record("trained", None)], restart=False).rests(scheduled(2), 2)


def test_t_quantiles_are_those_of_the_tables():
    known = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 9: 2.262, 30: 2.042, 1000: 1.962}
    assert {degrees: round(t_quantile(degrees), 3) for degrees in known} == known


def test_a_change_is_paired_by_task_and_leaves_out_tasks_that_one_side_lacks():
    change = compare({"a": 0.0, "b": 0.5, "c": 0.7, "d": 1.0}, {"a": 0.1, "b": 0.7, "c": 1.0}).change
    margin = 4.303 * 0.1 / 3**0.5
    assert (change.tasks, change.mean, change.low, change.high) == pytest.approx(
        (3, 0.2, 0.2 - margin, 0.2 + margin), abs=1e-4
    )
    assert estimate([1.0]).low is None


def test_the_interval_covers_the_truth_nineteen_times_in_twenty():
    noise = random.Random(0)
    intervals = [estimate([noise.gauss(0.1, 0.3) for _ in range(6)]) for _ in range(1000)]
    assert 930 <= sum(one.low < 0.1 < one.high for one in intervals) <= 970
