"""Each step's learning rate, and whether it is a checkpoint. Pure: both depend on the step's number alone."""

import math

from forgeway.settings import TrainSettings


def learning_rate(train: TrainSettings, step: int) -> float:
    """Steps count from 1. A decay would reach 0 one step after `max_steps`, so that the last step still learns."""
    if step <= train.warmup_steps:
        return train.learning_rate * (step / train.warmup_steps)
    if train.schedule == "constant":
        return train.learning_rate
    assert train.max_steps is not None
    progress = (step - 1 - train.warmup_steps) / (train.max_steps - train.warmup_steps)
    if train.schedule == "linear":
        return train.learning_rate * (1 - progress)
    return train.learning_rate * (1 + math.cos(math.pi * progress)) / 2


def is_checkpoint(train: TrainSettings, step: int) -> bool:
    return step % train.checkpoint_every == 0 or step == train.max_steps


def describe(train: TrainSettings) -> str:
    phrases = [f"learning rate {train.learning_rate:.3g}"]
    if train.warmup_steps:
        phrases.append(f"warm-up until step {train.warmup_steps}")
    if train.schedule != "constant":
        phrases.append(f"{train.schedule} decay until step {train.max_steps}")
    return ", ".join(phrases)
