"""Rules that detect the known ways in which a run fails to learn. docs/guides/diagnose.md gives every threshold.

Invariant: each rule is a pure function of the evidence, and finds nothing when it has too little data.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import fmean, median

from ..pool import TWO_MODELS_ADVICE, Evidence, to_mend
from ..settings.tunable import Proposal, lookup
from .trends import curve, domain_curves, early_and_late, fall, progress, shifted
from .weighing import held_out_rise, reason_to_wait


@dataclass(frozen=True)
class Finding:
    name: str
    evidence: str
    advice: str
    """What the user should do, with the setting to change."""
    change: tuple[str, float] | None = None
    """The setting and the value that `--apply` would set."""

    @property
    def proposal(self) -> Proposal | None:
        return Proposal(*self.change, f"{self.name}: {self.evidence}") if self.change else None


def find(run: Evidence) -> list[Finding]:
    return [_weighed(finding, rule, run) for rule in RULES if (finding := rule(run))]


def _weighed(finding: Finding, rule: Callable[[Evidence], Finding | None], run: Evidence) -> Finding:
    """The finding, without its change if the evaluations or a recent change speak for waiting."""
    if finding.change is None or (reason := reason_to_wait(run, finding.change[0], rule)) is None:
        return finding
    return replace(finding, advice=f"Change nothing yet: {reason}.", change=None)


def excluded_calls(run: Evidence) -> Finding | None:
    excluded = run.status["excluded"]
    if not (reasons := to_mend(excluded)):
        return None
    return Finding(
        "excluded_calls",
        f"of the latest calls, these are not trained on: {excluded['summary']}",
        " ".join(f"For {one['reason']}: {one['advice']}." for one in reasons),
    )


def two_models(run: Evidence) -> Finding | None:
    if run.two_models is None:
        return None
    return Finding("two_models", run.two_models, f"{TWO_MODELS_ADVICE}.")


def no_signal(run: Evidence) -> Finding | None:
    compared = [group for group in run.groups if group["drop_reason"] != "too_few"]
    uniform = [
        group["reward"] for group in compared if group["drop_reason"] == "no_signal" and group["reward"] is not None
    ]
    if len(run.groups) >= 12 and len(compared) <= 0.2 * len(run.groups):
        return Finding(
            "no_signal",
            f"{len(run.groups) - len(compared)} of the last {len(run.groups)} groups had fewer than two scored episodes",
            "Nothing can be compared. Look at episodes.error, keep window.group_size above 1, and where tasks never "
            'repeat set reward.baseline = "domain".',
        )
    if len(compared) < 12 or len(uniform) < 0.8 * len(compared) or progress(run, fmean(uniform)) >= 0.5:
        return None
    usual, _ = Counter(round(reward, 6) for reward in uniform).most_common(1)[0]
    return Finding(
        "no_signal",
        f"in {len(uniform)} of the last {len(compared)} groups every episode had the same reward, most often {usual:g}",
        "Check the verifier. If that reward is failure, add easier tasks or partial rewards; if it is success, harder "
        f"tasks. Raising window.group_size (now {lookup(run.config, 'window.group_size')}) finds rarer differences.",
    )


_DROP_ADVICE = {
    "no_signal": "its episodes all had the same return, so the tasks are mastered or out of reach, or the verifier "
    "cannot tell attempts apart",
    "too_few": "fewer than two of its episodes were scored with a call to train on; see episodes.error, "
    "calls.excluded and window.group_size",
    "stale": "it was more than window.max_lag steps old; score episodes sooner, or raise that",
    "failed_step": "training failed on it; see the trainer's log",
    "foreign_reward": "someone other than `forgeway run` posted a reward for it; isolate the agent",
}


def all_groups_dropped(run: Evidence) -> Finding | None:
    # A rollback drops many groups at once, and those that follow are sound.
    groups = [group for group in run.groups if group["drop_reason"] != "abandoned"]
    dropped = list(takewhile(lambda group: group["drop_reason"], groups))
    needed = 3 if len(dropped) == len(groups) else 12
    if len(dropped) < needed or no_signal(run):
        return None
    reasons = Counter(group["drop_reason"] for group in dropped).most_common()
    counts = ", ".join(f"{count} as {reason}" for reason, count in reasons)
    meanings = [f"For {reason}: {_DROP_ADVICE.get(reason, 'see groups.drop_reason')}." for reason, _ in reasons]
    return Finding(
        "all_groups_dropped",
        f"the last {len(dropped)} groups were all dropped, {counts}; see `forgeway show {dropped[0]['id']}`",
        " ".join(["No step is taken until a group is kept.", *meanings]),
    )


def policy_hardly_moves(run: Evidence) -> Finding | None:
    rewards, entropies = curve(run, "reward_mean"), curve(run, "entropy")
    if min(len(rewards), len(entropies)) < 10:
        return None
    curves = [rewards, entropies, *domain_curves(run).values()]
    if any(map(shifted, curves)) or (run.drift or 0) > 0.1 or logprob_gap(run) or held_out_rise(run):
        return None
    rate = lookup(run.config, "train.learning_rate")
    drift = "" if run.drift is None else f", and the logprobs of a fixed text moved by {run.drift:.2g} a token"
    return Finding(
        "policy_hardly_moves",
        f"over {run.status['step']} steps the reward stayed near {fmean(rewards):.3g} and the entropy near "
        f"{fmean(entropies):.3g}{drift}",
        f"The updates are too small to change what the policy does. Raise train.learning_rate (now {rate:g}): --apply "
        "can double it, and for more you must edit the setting and restart.",
        ("train.learning_rate", 2 * rate),
    )


def entropy_collapse(run: Evidence) -> Finding | None:
    early, late = early_and_late(run, "entropy")
    early_reward, reward = early_and_late(run, "reward_mean")
    # Low entropy is expected once the policy has learned the task.
    if not late < 0.25 * early or progress(run, reward) >= 0.3:
        return None
    return Finding(
        "entropy_collapse",
        f"entropy fell from {early:.3g} to {late:.3g} while the mean reward went from "
        f"{early_reward:.3g} to {reward:.3g}, of a best of {run.best_reward or 0:g}",
        "The policy has stopped exploring before it learned the task. Lower train.learning_rate, raise "
        "train.temperature, and consider `forgeway rollback` to a version from before the fall.",
        _halved_rate(run),
    )


def logprob_gap(run: Evidence) -> Finding | None:
    early, late = early_and_late(run, "logprob_diff")
    if not (late > 0.3 or (late > 0.03 and late > 3 * early)):
        return None
    _, lag = early_and_late(run, "lag_mean")
    evidence = f"the gap between the engine's and the trainer's logprobs went from {early:.2g} to {late:.2g} a token"
    if lag < 0.5:
        advice = (
            "Lag does not explain it: the engine and the trainer compute different things from the same weights. "
            "Run `forgeway doctor`, serve without quantization, and match train.dtype to the engine's."
        )
        return Finding("logprob_gap", f"{evidence}, with next to no lag", advice)
    advice = "The policy moves too far between sampling and training. Lower train.learning_rate or window.capacity."
    return Finding("logprob_gap", f"{evidence}, at a lag of {lag:.1f} steps", advice, _halved_rate(run))


def truncation(run: Evidence) -> Finding | None:
    cut = [call for call in run.calls if call["finish_reason"] == "length"]
    if len(run.calls) < 20 or len(cut) < 0.3 * len(run.calls):
        return None
    return Finding(
        "truncation",
        f"{len(cut)} of the last {len(run.calls)} replies were cut off, at a median of "
        f"{median(call['tokens'] for call in cut):.0f} tokens; see `forgeway show {cut[-1]['id']}`",
        "Raise the agent's max_tokens, or the engine's --max-model-len. If the replies ramble, lower train.temperature "
        "or turn thinking off in gateway.chat_template_kwargs.",
    )


_FORK_ADVICE = {
    "template": 'Set gateway.reasoning = "keep", so that the template does not render the history anew.',
    "tools_changed": "Have the agent offer the same tools, in the same order, in every call of an episode.",
    "calls_withheld": "The model writes several tool calls where one is allowed; let the agent take parallel calls.",
    "new_context": "Keep the opening messages the same through an episode; a clock in the system prompt breaks them.",
}


def prefix_breaks(run: Evidence) -> Finding | None:
    follow_ups = [call for call in run.calls if call["parent_id"] or call["fork_reason"]]
    forks = [call for call in follow_ups if call["fork_reason"]]
    if len(follow_ups) < 20 or len(forks) < 0.4 * len(follow_ups):
        return None
    reason, _ = Counter(call["fork_reason"] for call in forks).most_common(1)[0]
    example = next(call for call in reversed(forks) if call["fork_reason"] == reason)
    difference = ""
    if example["fork_detail"]:
        difference = "where {was!r} became {now!r} after {same!r}; ".format_map(example["fork_detail"])
    advice = _FORK_ADVICE.get(reason, "Have the agent send its history back unchanged, and compact it less often.")
    return Finding(
        "prefix_breaks",
        f"{len(forks)} of the last {len(follow_ups)} follow-up calls started a new branch, most often for {reason}, "
        f"{difference}see `forgeway show {example['id']}`",
        f"Training stays correct, but each break is computed again by the engine and the trainer. {advice}",
    )


def straggler(run: Evidence) -> Finding | None:
    head, window = run.head, run.status["window"]
    durations = [group["seconds"] for group in run.groups if not group["gathered"] and group["seconds"] is not None]
    if head is None or not durations:
        return None
    admitted = window["next_position"] - run.status["head"]
    blocks_others = admitted >= window["capacity"] or window["finished"] > 0
    overtaken = head["behind"] >= (admitted - 1) / 2
    slow = head["seconds"] >= max(4 * median(durations), 30)
    if not (blocks_others and overtaken and slow):
        return None
    return Finding(
        "straggler",
        f"the group at the head (task {head['task'][:80]!r}) has run for {head['seconds']:.0f} s, against a median of "
        f"{median(durations):.0f} s, with {head['open']} of {head['size']} episodes open and {head['behind']} groups done "
        f"behind it; see `forgeway show {head['episode']}`",
        "If its agent is stuck, lower window.lease_seconds or window.deadline_seconds, or give `forgeway run` a "
        "--timeout. If such tasks are just long, raise window.fraction and window.capacity.",
    )


def starved_trainer(run: Evidence) -> Finding | None:
    steps = [step for step in run.steps[-8:] if step["interval"] and "seconds" in step]
    if len(steps) < 4:
        return None
    # Time spent on groups with equal rewards is left to `no_signal`. Medians ignore a pause between runs.
    interval = median(step["interval"] * (1 - step.get("no_signal_fraction", 0)) for step in steps)
    busy = median(step["seconds"] for step in steps)
    if interval < 10 or busy > 0.1 * interval:
        return None
    return Finding(
        "starved_trainer",
        f"a step takes {busy:.1f} s, and its groups take {interval:.0f} s to arrive; {run.status['window']['open']} "
        f"groups are open now, of the {lookup(run.config, 'window.capacity')} that the window admits",
        "Run more agents at once (`forgeway run --concurrency`). If the window is full, raise window.capacity; "
        "if the engines are, add to engine.urls.",
    )


def domain_regression(run: Evidence) -> Finding | None:
    falls = {domain: fall(rewards) for domain, rewards in domain_curves(run).items()}
    fallen = {domain: drop for domain, drop in falls.items() if drop}
    if not fallen or len(falls) < 2:
        return None
    details = "; ".join(f"{domain!r} fell from {best:.3g} to {now:.3g}" for domain, (best, now) in fallen.items())
    others = "the other domains did not" if len(fallen) < len(falls) else "no domain held"
    return Finding(
        "domain_regression",
        f"the reward of {details}, and {others}",
        "Give it more weight (`forgeway run FILE:WEIGHT`), and raise train.groups_per_step so that each step sees "
        "every domain.",
        ("train.groups_per_step", 2 * lookup(run.config, "train.groups_per_step")),
    )


RULES: Sequence[Callable[[Evidence], Finding | None]] = (
    excluded_calls,
    two_models,
    no_signal,
    all_groups_dropped,
    policy_hardly_moves,
    entropy_collapse,
    logprob_gap,
    truncation,
    prefix_breaks,
    straggler,
    starved_trainer,
    domain_regression,
)


def _halved_rate(run: Evidence) -> tuple[str, float]:
    return "train.learning_rate", lookup(run.config, "train.learning_rate") / 2
