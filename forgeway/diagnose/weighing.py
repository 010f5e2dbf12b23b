"""Whether a rule's change should wait, because the run is improving or an earlier change has not had its time. Pure."""

from collections.abc import Callable
from dataclasses import replace

from ..pool import Evidence, HeldOut

SETTLING_STEPS = 10
_SHAPE_LEARNING = (
    "train.learning_rate",
    "train.groups_per_step",
    "train.temperature",
    "train.loss",
    "train.max_is_weight",
    "train.trust_region",
    "train.kl_weight",
    "reward.advantage",
    "reward.normalize",
    "window.capacity",
    "window.group_size",
)
"""After a change to one of these, the earlier steps no longer say how the run will go on."""


def reason_to_wait(run: Evidence, setting: str, rule: Callable[[Evidence], object]) -> str | None:
    """Why the setting that `rule` would change should stay as it is for now, or None."""
    if rise := held_out_rise(run):
        return f"{describe_held_out(rise)}. Keep evaluating, and diagnose again if it stops rising"
    if run.pending:
        return f"a change of {run.pending[0]} is waiting for the trainer's next step"
    for name in dict.fromkeys((setting, *_SHAPE_LEARNING)):
        values = run.history.get(name, [])
        if len(values) < 2:
            continue
        old, new = values[-2:]
        change = f"{name} went from {old.value} to {new.value} at step {new.first_step}"
        if run.status["step"] - new.first_step + 1 < SETTLING_STEPS:
            return f"{change}, and its effect needs {SETTLING_STEPS} steps to show"
        if name == setting and not rule(_since(run, new.first_step)):
            return f"{change}, and the steps since then do not show this"
    return None


def held_out_rise(run: Evidence) -> HeldOut | None:
    """A recent evaluation that is better than the one before it, or than the first unless it has fallen since."""
    step = run.status["step"]
    for one in run.held_out:
        if step - one.step > max(SETTLING_STEPS, step // 3) or one.comparison.is_worse:
            return None
        if one.comparison.is_better:
            return one
    return None


def describe_held_out(held_out: HeldOut) -> str:
    found = held_out.comparison
    return (
        f"held-out reward went from {found.before:.3g} (version {held_out.old_version}) "
        f"to {found.after:.3g} (version {held_out.version})"
    )


def _since(run: Evidence, first_step: int) -> Evidence:
    """The evidence of a run that had started at this step."""
    steps = [step for step in run.steps if step["step"] >= first_step]
    return replace(run, status=run.status | {"step": len(steps)}, first_steps=steps, steps=steps)
