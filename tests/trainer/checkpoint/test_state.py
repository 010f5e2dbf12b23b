import errno
import os
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from forgeway.trainer.checkpoint import folders, pieces, state
from forgeway.trainer.checkpoint.write import SavedModel, write_version
from forgeway.trainer.optimizer import Optimizer
from forgeway.trainer.ranks import Ranks
from forgeway.up.ports import free_port
from tests.support.training import CPU, rank_processes, read_state

# Sizes that do not divide by the ranks, and that leave some ranks nothing.
SHAPES = {"experts": (6, 3, 5), "two_experts": (2, 4, 2), "one_row": (1, 7)}
LAYOUTS = {
    "rows": ((4,), [Shard(0)]),
    "rows within experts": ((2, 2), [_StridedShard(0, split_factor=2), Shard(0)]),
    "columns within experts": ((2, 2), [Shard(1), Shard(0)]),
    "replicated": ((2, 2), [Replicate(), Shard(0)]),
}


class PlainFiles:
    def write(self, folder, weights):
        save_file(dict(weights), folder / "model.safetensors")


class FullDisk:
    def write(self, folder, weights):
        next(iter(weights))
        raise OSError(errno.ENOSPC, "No space left on device")


def random_tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


class Run:
    """An optimizer whose weights and gradients are random, and the same under every layout."""

    def __init__(self, ranks=CPU, layout=None, seed=0):
        self.ranks = ranks
        self.layout = layout and (init_device_mesh("cpu", layout[0]), layout[1])
        self.weights = {name: self.placed(whole).requires_grad_() for name, whole in random_tensors(seed).items()}
        self.optimizer = Optimizer(self.weights, ranks)

    def placed(self, whole):
        if not self.layout:
            return whole
        mesh, placements = self.layout
        if len(whole) % 2:  # only the experts are divided by expert
            placements = [Shard(0) if isinstance(one, _StridedShard) else one for one in placements]
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)

    def step(self, seed):
        for name, gradient in random_tensors(seed).items():
            self.weights[name].grad = self.placed(gradient)
        self.optimizer.step(0.1, self.optimizer.grad_norm())
        return self

    def read(self, folder):
        self.optimizer.read(folder / "state")
        return self

    def write(self, folder, files=None, **what):
        model = SavedModel("", self.optimizer.snapshot(**what), files or PlainFiles())
        return write_version(folder, [model], None, self.ranks)

    def state(self):
        return self.optimizer.snapshot().state


def write_as_release_0_1(run, folder):
    """From three ranks, each with a run of rows."""
    (folder / "state").mkdir(parents=True)
    tensors = run.state()
    updates = str(tensors.pop("updates").item())
    for rank in range(3):
        rows = {
            key: whole.tensor_split(3)[rank].clone()
            for key, whole in zip(tensors, torch.atleast_1d(*tensors.values()), strict=True)
        }
        save_file(rows, folder / "state" / f"rank-{rank:05}.safetensors", metadata={"updates": updates})


def on_rank(rank, port, home):
    os.environ.update(RANK=str(rank), WORLD_SIZE="4", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    ranks, previous, failures = Ranks.join(), home / "one", []
    for number, (name, layout) in enumerate(LAYOUTS.items(), 2):
        run = Run(ranks, layout, seed=99).read(previous).step(number)
        previous = home / name
        assert run.write(previous) is None
        assert run.write(home / f"{name}, served", checkpoint=False) is None

        assert run.read(home / "old").step(2).write(home / f"{name}, from old") is None
        assert run.optimizer.align(random_tensors(7).items()) > 1
        assert run.write(home / f"{name}, aligned", checkpoint=False) is None

    failures.append(run.write(home / "full", FullDisk()))
    (home / "file").touch()
    with patch.object(folders, "STATE", "../file/state" if rank == 2 else "state"):
        failures.append(run.write(home / "one rank fails"))
    assert run.write(home / "afterwards") is None
    return failures, pieces.box(Run(ranks, LAYOUTS["rows within experts"]).weights["experts"]).offsets[0]


@pytest.mark.slow
def test_four_ranks_resume_under_any_placements_and_write_what_one_rank_would(tmp_path):
    one = Run().step(1)
    assert one.write(tmp_path / "one") is None
    write_as_release_0_1(one, tmp_path / "old")
    port = free_port()
    with rank_processes(4) as ranks:
        results = [job.result(600) for job in [ranks.submit(on_rank, rank, port, tmp_path) for rank in range(4)]]

    assert [first_expert for _, first_expert in results] == [0, 3, 2, 5], "the experts must be out of rank order"
    for (full, one_rank), _ in results:
        assert "No space left" in full and "Not a directory" in one_rank
    for number, name in enumerate(LAYOUTS, 2):
        folder = tmp_path / name
        assert folders.damage(folder, state=True) is None
        torch.testing.assert_close(read_state(folder / "state"), one.step(number).state())
        resumed = Run(seed=99).read(folder)
        for served in (folder, tmp_path / f"{name}, served"):
            torch.testing.assert_close(load_file(served / "model.safetensors"), resumed.weights, rtol=0, atol=0)
        torch.testing.assert_close(read_state(tmp_path / f"{name}, from old" / "state"), Run().step(1).step(2).state())
        aligned = load_file(tmp_path / f"{name}, aligned" / "model.safetensors")
        torch.testing.assert_close(aligned, random_tensors(7), rtol=0, atol=0)


def test_a_checkpoint_holds_no_pickle_and_may_have_many_files(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_FILE_BYTES", 400)
    run = Run().step(1)
    assert run.write(tmp_path / "v") is None
    files = list((tmp_path / "v" / "state").iterdir())
    assert len(files) > 2 and all(load_file(file) for file in files)
    torch.testing.assert_close(Run(seed=99).read(tmp_path / "v").state(), run.state(), rtol=0, atol=0)


@pytest.mark.parametrize("write", [Run.write, write_as_release_0_1])
def test_one_rank_resumes_either_format_also_with_a_scalar_weight(tmp_path, monkeypatch, write):
    monkeypatch.setitem(SHAPES, "scalar", ())
    run = Run().step(1)
    write(run, tmp_path / "v")
    resumed = Run(seed=99).read(tmp_path / "v")
    torch.testing.assert_close(resumed.step(2).state(), run.step(2).state(), rtol=0, atol=0)


def test_a_folder_in_the_librarys_pickled_format_is_not_opened(tmp_path):
    run = Run()
    torch.distributed.checkpoint.save(run.state(), checkpoint_id=tmp_path / "state", no_dist=True)
    assert (tmp_path / "state" / ".metadata").exists()
    with pytest.raises(ValueError, match="it has no optimizer"):
        run.read(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_aligning_with_rounded_weights_keeps_the_digits_that_rounding_lost(dtype):
    true = random_tensors(0)
    stored = {name: weight.to(dtype) for name, weight in true.items()}
    run = Run()
    assert run.optimizer.align(stored.items()) == 0
    torch.testing.assert_close(run.weights, true, rtol=0, atol=0)

    for name, noise in random_tensors(1).items():
        run.weights[name].detach().add_(noise, alpha=1e-3)
    before = {name: (weight - true[name]).norm() for name, weight in run.weights.items()}
    assert run.optimizer.align(stored.items()) > 0
    for name, weight in run.weights.items():
        assert torch.equal(weight.to(dtype), stored[name])
        assert (weight - true[name]).norm() <= before[name]
