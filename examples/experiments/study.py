"""A study compares arms on several seeds. This runs it, and makes its tables and pictures from the saved results.

Invariants:
- A run is saved as soon as it ends and is never repeated, so a study resumes where it stopped.
- All arms of a seed run before the next seed, so a stop leaves whole comparisons and a change of load hits all arms.
- A result that was measured with other settings is refused. It is neither reported nor overwritten.
"""

import argparse
import json
import os
import time
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure


def parse_arguments(description, *, groups, held_out=64, seeds=(1, 2, 3)):
    """By default, seed 0 is left for choosing the task and its settings."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, nargs="+", default=seeds)
    parser.add_argument("--arms", nargs="+", help="run only these arms")
    parser.add_argument("--groups", type=int, default=groups, help="groups to train on, in each run")
    parser.add_argument("--held-out", type=int, default=held_out, help="tasks in an evaluation")
    parser.add_argument("--results", type=Path, default=Path("build/experiments"), help="where results and pictures go")
    parser.add_argument("--report", action="store_true", help="run nothing, and report the results that are there")
    return parser.parse_args()


def run_study(name, arms, run, options):
    """Calls `run(arms[arm], seed, options)` for each result that is missing, and returns all as `results[arm][seed]`.

    An arm is any JSON that describes it, such as its settings. `run` returns a dict of the figures to save.
    """
    if unknown := set(options.arms or ()) - set(arms):
        raise SystemExit(f"{name} has no arm {min(unknown)}; its arms are {', '.join(arms)}")
    results = {}
    for seed in options.seeds:
        for arm in options.arms or arms:
            path = options.results / name / f"{arm}-seed{seed}.json"
            design = {"arm": arms[arm], "groups": options.groups, "held_out": options.held_out}
            if not path.exists() and not options.report:
                print(f"{name}: running {arm} on seed {seed}", flush=True)
                started = time.monotonic()
                figures = run(arms[arm], seed, options)
                machine = {"seconds": round(time.monotonic() - started), "load": round(os.getloadavg()[1], 1)}
                _save(path, {"design": design, "machine": machine, **figures})
            if path.exists():
                results.setdefault(arm, {})[seed] = _load(path, design)
    if not results:
        raise SystemExit(f"{options.results / name} has no results for these seeds; run the study without --report")
    return results


def _save(path, result):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in result.items())
    partial = path.with_suffix(".partial")
    partial.write_text(f"{{\n{lines}\n}}\n")
    partial.replace(path)


def _load(path, design):
    result = json.loads(path.read_text())
    if result["design"] != design:
        raise SystemExit(f"{path} was measured with other settings; delete it, or name another folder with --results")
    return result


def table(header, rows):
    """In Markdown, as the results page has it."""
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def by_seed(runs, figure, style=".0%"):
    """A table's cell, with `figure(run)` for each seed of an arm."""
    return ", ".join(format(figure(run), style) for run in runs.values())


def block_means(values, size):
    """A curve: the mean of each `size` values in a row, placed at the middle of its block."""
    blocks = {start: values[start : start + size] for start in range(0, len(values), size)}
    return [(start + len(block) / 2, fmean(block)) for start, block in blocks.items()]


def draw(path, panels):
    """Draws panels side by side. Each is `(title, x label, curves)`, and `curves[arm]` has a list of points a seed.

    Each seed is a thin line. If an arm's seeds have the same x values, their mean is a thick one.
    """
    figure = Figure(figsize=(4.2 * len(panels), 3.1), layout="constrained")
    for axes, (title, x_label, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for index, (arm, seeds) in enumerate(curves.items()):
            xs, ys = zip(*(zip(*points, strict=True) for points in seeds), strict=True)
            has_mean = len(set(xs)) == 1
            for x, y in zip(xs, ys, strict=True):
                (line,) = axes.plot(x, y, color=f"C{index}", linewidth=1, alpha=0.3 if has_mean else 0.8)
            if has_mean:
                (line,) = axes.plot(xs[0], list(map(fmean, zip(*ys, strict=True))), color=f"C{index}", linewidth=2.2)
            line.set_label(arm)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel(x_label)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=80)
