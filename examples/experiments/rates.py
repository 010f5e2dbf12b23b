"""Which learning rate suits each loss? Both try the same rates, on the seed that `losses.py` does not report.

The window is large, because a long lag is where the two losses differ most.
"""

from statistics import fmean

import needle
from lab import lab
from study import by_seed, parse_arguments, run_study, table

SETTINGS = needle.SETTINGS | {"window.capacity": 14}
ARMS = {
    f"{loss}-{rate:g}": SETTINGS | {"train.loss": loss, "train.learning_rate": rate}
    for rate in (2e-4, 6e-4)
    for loss in ("cispo", "ppo")
}


def run(settings, seed, options):
    with lab(settings, seed) as forge:
        return needle.train_and_evaluate(forge, seed, options)


def report(results):
    rows = [
        [
            arm,
            by_seed(runs, lambda run: run["after"]["reward"]),
            by_seed(runs, lambda run: fmean(step["lag_mean"] for step in run["steps"]), ".1f"),
        ]
        for arm, runs in results.items()
    ]
    return table(["Loss and learning rate", "Held-out success", "Mean lag"], rows)


if __name__ == "__main__":
    options = parse_arguments(__doc__, groups=60, held_out=needle.HELD_OUT, seeds=(0,))
    print(report(run_study("rates", ARMS, run, options)))
