"""Times the trainer's real step on a tree, on a row per branch and on a row per call, with random weights.

    python -m benchmarks.step --shape 8b --device cuda turns single coding
    python -m benchmarks.step --shape 8b --device cuda --no-rows --rounds 1 long 192000
    python -m benchmarks.step --shape tiny --tau-bench gpt-4o-airline.json tau-bench

The workloads are turns, single, unshared, coding and tau-bench; `long N`, one episode of N tokens of which a quarter
are sampled; and `sequence N`, one call with every token in the loss. N may end in K, which is 1,024.

A step is the gradient and the update, after a warm-up; the median of the rounds is shown. It needs torch,
transformers, PEFT and pydantic-settings, but no install of Forgeway, no database and no download.
"""

import argparse
import logging
import math
import re
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch._dynamo.utils import calculate_time_spent, counters

from benchmarks import step_rows
from benchmarks.step_shapes import FULL_WEIGHTS, SHAPES, random_decoder, save_weightless_model, useful_flops
from benchmarks.tree_steps import peak_bytes
from benchmarks.tree_workloads import SYNTHETIC, synthetic, tau_bench
from forgeway.errors import ForgewayError
from forgeway.settings import Settings
from forgeway.trainer.learner import Learner
from forgeway.trainer.ranks import Ranks, use_expandable_segments
from forgeway.trainer.step.batch import StepFailed, TrainBatch
from forgeway.trainer.tree import Forest
from forgeway.trainer.tree.patching import swapped

HOPPER_TFLOPS = 989
"""Dense bfloat16, on an H100 or an H200."""
COLUMNS = ("Tokens", "Seconds", "Tokens/s", "MFU", "Peak GiB", "Tree's speed-up", "FLOP bound", "Of the bound")


def main(arguments=None):
    options = parse(arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("forgeway").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        try:
            learner = build_learner(options, folder)
        except ForgewayError as error:
            raise SystemExit(f"error: {error}") from None
    tflops = options.peak_tflops or (HOPPER_TFLOPS if options.device == "cuda" else matmul_tflops())
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{options.shape}, LoRA rank {options.lora_rank}, {learner.policy.dtype}, torch {torch.__version__}")
    print(f"{hardware}; MFU is of {tflops:.3g} TFLOP/s")
    for name in options.workloads:
        episodes = workload(name, learner.policy.config.vocab_size, options)
        compare(name, learner, Forest.from_calls(call for calls in episodes for call in calls), tflops, options)
    seconds, graphs = calculate_time_spent().get("total_wall_time", 0), counters["stats"]["unique_graphs"]
    print(f"\nCompiling took {seconds:.0f} s in all, for {graphs} graphs.")


def build_learner(options, folder):
    train = {"lora_rank": options.lora_rank, "compile": "auto" if options.compile is None else options.compile}
    device = torch.device("cpu")
    if options.device == "cuda":
        use_expandable_segments()
        device = torch.device("cuda", 0)
        train["gpu_memory_fraction"] = min(1, options.gpu_memory * 2**30 / torch.cuda.mem_get_info()[1])
    save_weightless_model(folder, options.shape)
    settings = Settings(model=folder, home=folder, train=train)
    return Learner(settings, Ranks(device), load=lambda _, dtype, lazy: random_decoder(options.shape, dtype, device))


def workload(name, vocabulary, options):
    """Episodes, each a list of calls."""
    if name in SYNTHETIC:
        return synthetic(vocabulary, **SYNTHETIC[name])
    if name == "tau-bench":
        try:
            return tau_bench(options.tau_bench, vocabulary, tasks=options.tasks, tokenizer=options.tokenizer)
        except (ValueError, LookupError, TypeError) as error:
            raise SystemExit(
                f"error: {options.tau_bench} is not a file of tau-bench's trajectories ({error})"
            ) from None
    tokens = size_of(name)
    if name.startswith("sequence"):
        return synthetic(vocabulary, episodes=1, shared=1, turns=1, observed=0, sampled=tokens)
    turns = math.ceil(tokens / 800)
    sampled = max(tokens // turns // 4, 1)
    observed = tokens // turns - sampled
    return synthetic(vocabulary, episodes=1, shared=tokens % turns, turns=turns, observed=observed, sampled=sampled)


def size_of(name):
    size = name.split()[1].upper()
    return int(size.removesuffix("K")) * (1024 if size.endswith("K") else 1)


def compare(name, learner, forest, tflops, options):
    """Prints a table: the tree, and each baseline that differs from it."""
    print_row("\n" + f"| {name:<26}", COLUMNS)
    print("|" + "|".join("-" * (width + 2) for width in (26, *map(column_width, COLUMNS))) + "|")
    layouts = {"tree": [forest]}
    if not options.no_rows:
        layouts["a row per branch"] = step_rows.branch_rows(forest)
        if len(forest.entries) > len(forest.shape.starts):
            layouts["a row per call"] = step_rows.call_rows(forest)
    tree_seconds, tree_flops = math.nan, useful_flops(learner.policy, forest)
    for layout, rows in layouts.items():
        timed = step_rows.evenly_spread(rows, options.rows)
        flops, timed_flops = (sum(useful_flops(learner.policy, row) for row in each) for each in (rows, timed))
        try:
            gradient, update, peak = measure(learner, step_rows.packed(timed), layout == "tree", options)
        except StepFailed as failure:
            print(f"| {layout:<26} | not trained, because {failure}")
            continue
        seconds, tokens = gradient * flops / timed_flops + update, sum(row.tokens for row in rows)
        cells = [f"{tokens:,}", f"{seconds:.3f}", f"{tokens / seconds:,.0f}", f"{flops / seconds / tflops / 1e12:.1%}"]
        cells.append(f"{peak / 2**30:.2f}")
        if layout == "tree":
            tree_seconds = seconds
            cells += ["", "", ""]
        else:
            speedup, bound = seconds / tree_seconds, flops / tree_flops
            cells += [f"{speedup:.2f}x", f"{bound:.2f}x", f"{speedup / bound:.0%}"]
        label = layout if len(timed) == len(rows) else f"{layout} ({len(timed)} timed)"
        print_row(f"| {label:<26}", cells)


def measure(learner, forest, is_tree, options):
    """The seconds of the gradient and of the update, and the peak bytes with the weights."""
    batch = cispo_batch(forest, learner.policy.config.vocab_size)
    scorer = learner.policy.scorer
    method = scorer.method if is_tree else replace(scorer.method, attention=step_rows.best_row_backend)

    def step():
        gradient = seconds_of(lambda: learner.gradient(batch), options.device)
        return gradient, seconds_of(lambda: learner.update(1e-6), options.device)

    # One layout's running out of memory must not lower the budget of the next.
    with swapped(scorer, "method", method), swapped(learner.microbatches, "budget", learner.microbatches.budget):
        step()
        resident = sum(weight.nbytes for weight in learner.policy.module.parameters())
        if options.device == "cuda":
            resident = torch.cuda.memory_allocated()
        times = []
        if options.device == "cuda":
            peak = peak_bytes(lambda: times.extend(step() for _ in range(options.rounds)), "cuda")
        else:  # counting a CPU's allocations slows the step down
            peak = peak_bytes(step, "cpu")
            times.extend(step() for _ in range(options.rounds))
        if options.profile and is_tree:
            with torch.profiler.profile() as profile:
                step()
            print(profile.key_averages().table(sort_by=f"self_{options.device}_time_total", row_limit=40))
    gradient, update = map(statistics.median, zip(*times, strict=True))
    return gradient, update, resident + peak


def cispo_batch(forest, vocabulary):
    """Advantages of 1 and -1 in turn, and the engine's logprobs at those of a uniform policy."""
    scales = dict.fromkeys(forest.keys, 1 / sum(forest.lengths))
    advantages = {key: (-1) ** index for index, key in enumerate(forest.keys)}
    sampled = {entry.key: np.full(len(entry.targets), -math.log(vocabulary), np.float32) for entry in forest.entries}
    return TrainBatch(forest, scales, sampled, advantages)


def seconds_of(work, device):
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def matmul_tflops():
    """A CPU has no published peak, so its best rate on a large FP32 product stands in."""
    matrix = torch.randn(1024, 1024)
    return 2 * 1024**3 / min(seconds_of(lambda: matrix @ matrix, "cpu") for _ in range(10)) / 1e12


def column_width(column):
    return max(len(column), 9)


def print_row(start, cells):
    padded = (cell.rjust(column_width(column)) for cell, column in zip(cells, COLUMNS, strict=True))
    print(f"{start} | {' | '.join(padded)} |", flush=True)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--shape", choices=SHAPES, help="default: 8b on a GPU, tiny on a CPU")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--lora-rank", type=int, help="0 trains the full weights; default: 0 for 1.7b, else 16")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="default: on a GPU")
    parser.add_argument("--gpu-memory", type=float, default=80, metavar="GIB", help="the most to use (default: 80)")
    parser.add_argument("--peak-tflops", type=float, help=f"what MFU is a share of (default on a GPU: {HOPPER_TFLOPS})")
    parser.add_argument("--tau-bench", metavar="FILE", help="tau-bench's gpt-4o-airline.json")
    parser.add_argument("--tasks", type=int, default=2, help="how many of its tasks, with four episodes each")
    parser.add_argument("--tokenizer", help="a name or folder to tokenize it with; default: a token for each word")
    parser.add_argument("--rows", type=int, default=8, help="the most rows timed, then scaled by FLOPs; 0 times all")
    parser.add_argument("--no-rows", action="store_true", help="time only the tree")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also print the tree's slowest operations")
    options = parser.parse_intermixed_args(arguments)

    options.workloads = re.findall(r"(?:long|sequence) \d+[kK]?(?!\S)|\S+", " ".join(options.workloads))
    for name in options.workloads:
        if name not in (*SYNTHETIC, "tau-bench") and " " not in name:
            parser.error(f"{name} is no workload; choose from {', '.join(SYNTHETIC)}, tau-bench, long N, sequence N")
        if " " in name and size_of(name) < 2:
            parser.error(f"{name} is too short; a workload needs at least 2 tokens")
    if "tau-bench" in options.workloads and not (options.tau_bench and Path(options.tau_bench).is_file()):
        parser.error("tau-bench needs --tau-bench, with the path of its historical_trajectories/gpt-4o-airline.json")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; use --device cpu --shape tiny")
    for flag in ("rounds", "tasks", "gpu_memory", "peak_tflops"):
        if (value := getattr(options, flag)) is not None and not value > 0:
            parser.error(f"--{flag.replace('_', '-')} must be above 0")
    if min(options.rows, options.lora_rank or 0) < 0:
        parser.error("--rows and --lora-rank must be at least 0")
    options.shape = options.shape or ("8b" if options.device == "cuda" else "tiny")
    if options.lora_rank is None:
        options.lora_rank = 0 if options.shape in FULL_WEIGHTS else 16
    return options


if __name__ == "__main__":
    main()
