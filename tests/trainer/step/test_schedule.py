import pytest
import torch
from transformers import get_scheduler

from forgeway.errors import ForgewayError
from forgeway.settings import TrainSettings, load_settings
from forgeway.trainer.step.schedule import learning_rate


def rates(steps, **train):
    return [learning_rate(TrainSettings(learning_rate=2.0, **train), step) for step in range(1, steps + 1)]


def test_a_warm_up_starts_above_0_and_ends_at_the_full_rate():
    assert rates(6, warmup_steps=4) == [0.5, 1, 1.5, 2, 2, 2]
    assert rates(2, warmup_steps=4, schedule="cosine", max_steps=2) == [0.5, 1]
    assert rates(2) == [2, 2]


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 3])
def test_a_decay_is_that_of_transformers(schedule, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    (factor,) = get_scheduler(schedule, optimizer, warmup, 10).lr_lambdas
    found = rates(10, warmup_steps=warmup, schedule=schedule, max_steps=10)
    assert found[warmup:] == pytest.approx([2 * factor(steps_done) for steps_done in range(warmup, 10)])
    assert found[-1] > 0


def test_a_decay_without_an_end_is_refused():
    with pytest.raises(ForgewayError, match=r"train\.schedule = 'cosine' in --set: it needs train\.max_steps"):
        load_settings(assigned={"train.schedule": "cosine"})
