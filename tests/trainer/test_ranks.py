import os
import signal
from dataclasses import replace
from unittest.mock import patch

import psutil
import pytest
import torch
from torch._dynamo.utils import counters

from forgeway.errors import ForgewayError
from forgeway.settings import RewardSettings
from forgeway.trainer.learner import Learner
from forgeway.trainer.ranks import Ranks
from forgeway.trainer.step.batch import TrainBatch
from forgeway.up.ports import free_port
from tests.support.training import (
    CPU,
    add_group,
    exit_status,
    random_group,
    rank_processes,
    read_weights,
    rows,
    run_trainer,
    save_byte_model,
    saved_weights,
    trainer_process,
    until,
    with_train,
)

UNEVEN = [random_group(0, episodes=7, turns=3), random_group(1, episodes=2, turns=1)]
_PAIR = random_group(2, episodes=2, turns=1)
_TWIN = replace(_PAIR.episodes[0].calls[0], id="twin", logprobs=[-20.0] * len(_PAIR.episodes[0].calls[0].logprobs))
ONE_BRANCH = [replace(_PAIR, episodes=[_PAIR.episodes[0], replace(_PAIR.episodes[1], calls=[_TWIN])])]
TORCHRUN = ("-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node")


def advance(settings, ranks, start, batches, end):
    """From the folder `start` to the folder `end`. Returns each step's gradient norm, and the last probe."""
    learner = Learner(settings, ranks, start and str(start))
    learner.microbatches.budget = replace(
        learner.microbatches.budget, tokens=30
    )  # several parts, some with recomputed activations
    norms = []
    for groups in batches:
        batch = TrainBatch.from_groups(groups, RewardSettings())
        norms.append(learner.gradient(batch)["grad_norm"])
        learner.update(1e-3)
    probe = learner.snapshot()
    assert learner.write(end) is None
    return norms, probe.logprobs


def on_rank(rank, port, work, cases):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    ranks = Ranks.join()
    return [work(settings, ranks, *rest) for settings, *rest in cases]


def on_two_ranks(work, cases):
    port = free_port()
    with rank_processes(2) as ranks:
        return [job.result(600) for job in [ranks.submit(on_rank, rank, port, work, cases) for rank in range(2)]]


def assert_same_update(start, found, expected):
    update = saved_weights(expected) - saved_weights(start)
    assert (saved_weights(found) - saved_weights(expected)).norm() < 1e-4 * update.norm()


def test_two_ranks_give_the_update_of_one_and_each_resumes_the_others_checkpoint(tiny_settings, tmp_path):
    tied = tiny_settings.model_copy(update={"model": save_byte_model(tmp_path / "tied", "qwen3")})
    # With rank 1, the second process holds no row at all of each adapter's first matrix.
    variants = [
        with_train(tiny_settings, lora_rank=1, draft_model=tied.model, kl_weight=0.5),
        with_train(tied, lora_rank=0, reference_model=tiny_settings.model, kl_weight=0.5),
    ]
    homes, batches = [tmp_path / "lora", tmp_path / "full"], [UNEVEN, ONE_BRANCH]
    assert len(TrainBatch.from_groups(ONE_BRANCH, RewardSettings()).forest.shape.starts) == 1, "a rank must stay empty"
    cases = []
    for settings, home in zip(variants, homes, strict=True):
        advance(settings, CPU, None, [], home / "start")
        advance(settings, CPU, None, [UNEVEN], home / "half")
        cases += [(settings, None, batches, home / "two"), (settings, home / "half", [ONE_BRANCH], home / "one-two")]
    results = on_two_ranks(advance, cases)[0]

    for settings, home, (norms, probe) in zip(variants, homes, results[::2], strict=True):
        expected_norms, expected_probe = advance(settings, CPU, None, batches, home / "one")
        assert norms == pytest.approx(expected_norms, rel=1e-4)
        assert probe == pytest.approx(expected_probe, abs=1e-4)
        assert_same_update(home / "start", home / "two", home / "one")
        assert_same_update(home / "start", home / "one-two", home / "one")
        for name in ("one", "two"):
            advance(settings, CPU, home / name, [UNEVEN], home / f"{name}-one")
        assert_same_update(home / "start", home / "two-one", home / "one-one")
    one, two = (dict(read_weights(homes[0] / name / "state" / "draft")) for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_two_ranks_in_bfloat16_come_close_to_float32(tiny_settings, tmp_path):
    variants = [with_train(tiny_settings, lora_rank=rank, dtype="bfloat16") for rank in (4, 0)]
    cases = [(settings, None, [UNEVEN], tmp_path / str(number)) for number, settings in enumerate(variants)]
    for settings, (norms, _) in zip(variants, on_two_ranks(advance, cases)[0], strict=True):
        exact, _ = advance(with_train(settings, dtype="float32"), CPU, None, [UNEVEN], tmp_path / "exact")
        assert norms == pytest.approx(exact, rel=0.05)


def advance_compiled(settings, ranks, *rest):
    """Also returns how many graphs there were after each step."""
    graphs, gradient = [], Learner.gradient

    def counting(learner, batch):
        assert learner.policy.layers.is_compiled
        metrics = gradient(learner, batch)
        graphs.append(counters["stats"]["unique_graphs"])
        return metrics

    with patch.object(Learner, "gradient", counting):
        return *advance(settings, ranks, *rest), graphs


@pytest.mark.slow
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full_weights"])
def test_two_ranks_with_compiled_layers_give_the_update_of_one_eager_rank(tiny_settings, tmp_path, rank):
    eager, batches = with_train(tiny_settings, lora_rank=rank), [UNEVEN, ONE_BRANCH, UNEVEN]
    cases = [(with_train(eager, compile=True), None, batches, tmp_path / "two")]
    results = on_two_ranks(advance_compiled, cases)
    expected_norms, expected_probe = advance(eager, CPU, None, batches, tmp_path / "one")
    for [(norms, probe, graphs)] in results:
        assert norms == pytest.approx(expected_norms, rel=1e-4)
        assert probe == pytest.approx(expected_probe, abs=1e-4)
        assert graphs[0] == graphs[-1] > 0


def run_out_of_memory(settings, ranks):
    learner = Learner(settings, ranks)
    learner.policy.module.register_forward_pre_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(ForgewayError, match="fewer tokens at a time"):
        learner.gradient(TrainBatch.from_groups(UNEVEN, RewardSettings()))
    ranks.compute.gather(None)
    again = Learner(settings, ranks)
    return again.microbatches.budget.tokens


@pytest.mark.slow
def test_a_rank_that_runs_out_of_memory_leaves_a_lower_budget_for_the_restart(tiny_settings):
    [first], [second] = on_two_ranks(run_out_of_memory, [(tiny_settings,)])
    assert first == second < TrainBatch.from_groups(UNEVEN, RewardSettings()).forest.tokens / 2


@pytest.mark.slow
@pytest.mark.parametrize("rank", [4, 0])
async def test_torchrun_on_two_nodes_trains_as_one_process_does(new_pool, rank):
    one, two = [await new_pool(lora_rank=rank, max_steps=3, learning_rate=1e-3) for _ in range(2)]
    bad = random_group(9)
    bad.episodes[0].calls[0].completion_ids[0] = 9999
    for pool in (one, two):
        for group in (bad, *map(random_group, range(6))):
            await add_group(pool, group)
    await run_trainer(one.settings)
    node = (*TORCHRUN, "1", "--master-port", str(free_port()), "--nnodes", "2", "--node-rank")
    with (
        trainer_process(two.settings, *node, "0", "-m", "forgeway.trainer") as first,
        trainer_process(two.settings, *node, "1", "-m", "forgeway.trainer") as second,
    ):
        assert await exit_status(first) == 0, first.output()
        assert await exit_status(second) == 0, second.output()
    paths = [(await pool.versions.newest()).path for pool in (one, two)]
    assert_same_update((await one.versions.get(1)).path, *paths)


@pytest.mark.slow
async def test_torchrun_goes_on_after_a_rank_is_killed_and_stops_on_a_signal(new_pool):
    pool = await new_pool(groups_per_step=1)
    command = (*TORCHRUN, "2", "--master-port", str(free_port()), "--max-restarts", "3", "-m", "forgeway.trainer")
    await add_group(pool, random_group(0))
    with trainer_process(pool.settings, *command) as torchrun:
        await until(pool, "count(*) = 1 FROM steps", 240)
        [(leader,)] = await rows(pool, "SELECT pid FROM _processes")
        next(child for child in psutil.Process(torchrun.pid).children() if child.pid != leader).kill()
        await add_group(pool, random_group(1))
        await until(pool, "count(*) = 2 FROM steps", 240)
        children = psutil.Process(torchrun.pid).children()
        torchrun.send_signal(signal.SIGTERM)
        await exit_status(torchrun)
    assert not any(child.is_running() for child in children)
    assert await rows(pool, "SELECT count(*) FROM _processes") == [(0,)]
