import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.tree_steps import peak_bytes
from forgeway.errors import ForgewayError
from forgeway.trainer.model import token_budget
from forgeway.trainer.model.calibration import Footprint
from forgeway.trainer.model.layers import Checkpointing
from forgeway.trainer.model.token_budget import Budget
from forgeway.trainer.ranks import Ranks
from forgeway.trainer.tree import Forest, Scorer
from tests.support.fast_paths import tuned_gradients, tuned_learner
from tests.support.tiny_models import tiny_model

GIB = 2**30
# Round figures of the order of an 8B model's: 36 layers, of which 10,000 tokens fit with nothing recomputed.
BUDGET = Budget(10_000, Footprint((140e3,) * 36, (16.5e3,) * 36, tiled=60e3, fixed=0), host_bytes=96e9)


def forest(*own, shared=1):
    return Forest.from_pairs([([1] * shared + [2 + index] * length, [1]) for index, length in enumerate(own)])


def planned(batch, budget=BUDGET):
    [parts] = budget.plan(Scorer(tiny_model()), batch, ranks=1).parts
    return [(part.tokens, checkpointing) for part, checkpointing in parts]


def test_only_as_many_layers_are_recomputed_as_it_takes():
    counts = [planned(forest(tokens - 1))[0][1].recomputed for tokens in (10_000, 10_100, 20_000, 40_000)]
    assert counts == [0, 1, 22, 33]


def test_a_192k_call_is_tiled_and_partly_moved_to_the_host():
    [(_, checkpointing)] = planned(forest(192_000))
    assert checkpointing == Checkpointing(recomputed=36, tiled=True, offloaded=27)


def test_no_more_is_moved_to_the_host_than_it_can_hold():
    [(_, checkpointing)] = planned(forest(192_000), replace(BUDGET, host_bytes=32e9))
    assert checkpointing.offloaded == 10


def test_a_forest_is_split_where_little_is_shared_and_recomputed_where_much_is():
    assert planned(forest(8000, 8000, shared=500)) == [(8500, Checkpointing())] * 2
    [(tokens, checkpointing)] = planned(forest(3000, 3000, 3000, shared=7000))
    assert tokens == 16_000
    assert 0 < checkpointing.recomputed < 36


@pytest.mark.parametrize("checkpointing", [Checkpointing(), Checkpointing(4), Checkpointing(8, tiled=True)])
def test_the_measured_footprint_predicts_a_long_calls_peak(checkpointing, tmp_path, monkeypatch):
    learner = tuned_learner(tmp_path, config={"num_hidden_layers": 8, "intermediate_size": 128})
    learner.policy.layers.tile = 128
    monkeypatch.setattr(Budget, "_least_checkpointing", lambda *_: checkpointing)
    peak = peak_bytes(lambda: tuned_gradients(learner, [([5] * 2000, [6])]), "cpu")
    predicted = 2000 * token_budget._device_bytes(learner.policy.footprint, checkpointing)
    assert 0.6 * predicted < peak < predicted


@pytest.fixture
def card(monkeypatch):
    """Stands in for torch's view of an 80 GiB card, of which the trainer holds 16 and another process 20."""
    state = SimpleNamespace(fraction=1.0, device=torch.device("cuda", 0))
    monkeypatch.setattr(
        torch.cuda, "set_per_process_memory_fraction", lambda share, _: setattr(state, "fraction", share)
    )
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: state.fraction)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (44 * GIB, 80 * GIB))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 16 * GIB)
    return state


def budget_on(card, fraction):
    model = SimpleNamespace(footprint=BUDGET.footprint, parameters={}, scorer=SimpleNamespace(vocabulary=0))
    model.config, model.trains_head = SimpleNamespace(hidden_size=0), False
    model.module = torch.nn.Linear(80_000, 100_000, device="meta")
    token_budget.limit_gpu_memory(card.device, fraction)
    return Budget.measure(model, Ranks(card.device), None)


@pytest.mark.parametrize(("fraction", "spare"), [(None, 44), (0.9, 44), (0.5, 24)])
def test_the_budget_is_what_is_free_within_the_trainers_share_of_the_card(card, fraction, spare):
    assert 0.85 * spare * GIB < budget_on(card, fraction).tokens * 38 * 140e3 < spare * GIB


def test_a_share_that_leaves_no_room_is_an_error_that_names_the_setting(card):
    with pytest.raises(ForgewayError, match=r"no room for activations.*raise train\.gpu_memory_fraction") as refusal:
        budget_on(card, 0.15)
    assert "needs 16 GiB before any token, and the trainer has 12 GiB" in str(refusal.value)
    assert "under about 6 billion parameters fits" in str(refusal.value)
    assert "gpu_memory_fraction above 0.2," in str(refusal.value)
    assert budget_on(card, 0.25).tokens > 256


def test_a_model_too_large_for_the_host_gets_the_smallest_budget_and_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(token_budget, "_host_share", lambda: 8 * GIB)
    module = torch.nn.Linear(2**15, 2**16, bias=False, device="meta")
    model = SimpleNamespace(footprint=BUDGET.footprint, parameters={}, module=module, trains_head=False)
    assert Budget.measure(model, Ranks(torch.device("cpu")), None).tokens == 256
    assert re.search(r"needs 8 GiB .* has 4 GiB.* 1\.1 billion .*more memory", caplog.text)
