"""CISPO against PPO's clip at two lags, and distillation against RL alone, on reasoning-gym's `needle_haystack`.

`rates.py` chose each loss's learning rate. The teacher is the arm `cispo-lag1`, trained on a seed that is not reported.
"""

import shutil
from argparse import Namespace
from pathlib import Path
from statistics import fmean

import needle
from lab import lab
from study import block_means, by_seed, draw, parse_arguments, run_study, table

TEACHER, TEACHER_SEED = Path("build/teacher"), 0
CISPO = needle.SETTINGS | {"train.loss": "cispo", "train.learning_rate": 6e-4}
PPO = needle.SETTINGS | {"train.loss": "ppo", "train.learning_rate": 6e-4}
# A full window sets the lag. It holds more than 8 groups, because those with equal rewards take no step.
LAG_1, LAG_8 = {"window.capacity": 1}, {"window.capacity": 12}
RL_ALONE = "cispo-lag1"
ARMS = {
    RL_ALONE: CISPO | LAG_1,
    "ppo-lag1": PPO | LAG_1,
    "cispo-lag8": CISPO | LAG_8,
    "ppo-lag8": PPO | LAG_8,
    "distill": CISPO | LAG_1 | {"train.reference_model": str(TEACHER), "train.kl_weight": 1.0},
}
COMPARISONS = {
    "lag 1": (RL_ALONE, "ppo-lag1"),
    "lag 8": ("cispo-lag8", "ppo-lag8"),
    "a teacher": (RL_ALONE, "distill"),
}
GROUPS_PER_POINT = 8


def train_teacher(settings, seed, options):
    with lab(settings, seed) as forge:
        figures = needle.train_and_evaluate(forge, seed, options)
        shutil.rmtree(TEACHER, ignore_errors=True)  # an earlier study's teacher
        forge.command("export", "weights", "--merge", "--to", TEACHER)
    return figures


def run(settings, seed, options):
    if "train.reference_model" in settings and not TEACHER.exists():
        raise SystemExit(f"the teacher's weights are not in {TEACHER}; delete its result too, and it is trained again")
    with lab(settings, seed) as forge:
        figures = needle.train_and_evaluate(forge, seed, options)
        if settings == ARMS[RL_ALONE]:  # the published weights are the same in every arm
            _, held_out = needle.draw_tasks(seed, options.groups, options.held_out)
            figures["before"] = forge.evaluate(held_out, needle.rollout_at_length, version=0, samples=needle.SAMPLES)
    return figures


def mean_of(metric):
    return lambda run: fmean(step[metric] for step in run["steps"])


def report_gain(runs):
    """How much of the gain is only the answer's format."""
    measures = {
        "Success": lambda scores: scores["reward"],
        "Starts with one of the names": lambda scores: scores["starts_with_a_name"],
        "Has one of the names": lambda scores: scores["has_a_name"],
        "The first such name is right": lambda scores: scores["first_name_is_right"],
        "The same, among replies that have a name": lambda scores: scores["first_name_is_right"] / scores["has_a_name"],
    }
    rows = [
        [name, *(f"{measure(run['before']):.0%} → {measure(run['after']):.0%}" for run in runs.values())]
        for name, measure in measures.items()
    ]
    return table(["Held-out replies", *(f"Seed {seed}" for seed in runs)], rows)


def report_arms(results):
    rows = [
        [
            f"`{arm}`",
            by_seed(runs, lambda run: run["after"]["reward"]),
            f"{fmean(run['after']['reward'] for run in runs.values()):.0%}",
            by_seed(runs, lambda run: fmean(run["rewards"])),
            by_seed(runs, lambda run: len(run["steps"]), "d"),
            by_seed(runs, mean_of("lag_mean"), ".1f"),
            by_seed(runs, mean_of("clip_fraction")),
        ]
        for arm, runs in results.items()
    ]
    header = ["Arm", "Held-out success", "Its mean", "Success in training", "Steps", "Mean lag", "Tokens clipped"]
    return table(header, rows)


def draw_curves(results, path):
    """Each task is played once, so the training episodes also measure success on questions that are new."""

    def points(run):
        size = run["design"]["arm"]["window.group_size"]
        return [(size * groups, 100 * success) for groups, success in block_means(run["rewards"], GROUPS_PER_POINT)]

    panels = [
        (
            f"Success in training (%): {title}",
            "episodes",
            {arm: list(map(points, results[arm].values())) for arm in arms},
        )
        for title, arms in COMPARISONS.items()
        if set(arms) <= set(results)
    ]
    if panels:
        draw(path, panels)


if __name__ == "__main__":
    options = parse_arguments(__doc__, groups=needle.GROUPS, held_out=needle.HELD_OUT)
    if "distill" in (options.arms or ARMS):
        alone = Namespace(**vars(options) | {"seeds": [TEACHER_SEED], "arms": None})
        teacher = run_study("teacher", {RL_ALONE: ARMS[RL_ALONE]}, train_teacher, alone)[RL_ALONE][TEACHER_SEED]
        print(f"The teacher's held-out success is {teacher['after']['reward']:.0%}.\n")
    results = run_study("losses", ARMS, run, options)
    if RL_ALONE in results:
        print(report_gain(results[RL_ALONE]), end="\n\n")
    print(report_arms(results))
    draw_curves(results, options.results / "losses.png")
