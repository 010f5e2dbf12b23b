"""Does a rank's memory fall with the number of ranks? `python -m benchmarks.loading [--ranks 1 2 4] [--layers 8]`

Each rank makes the trainer's own model with a LoRA adapter, on a CPU, from a random mixture of experts in block FP8.
The figure is how far its resident memory rose above what it had before, at its highest, until the model
was sharded. That includes the pages of the checkpoint that it mapped. It needs Linux.
"""

import argparse
import re
import tempfile
from pathlib import Path
from unittest.mock import patch

from forgeway.modeling.decoder import load_decoder
from forgeway.settings import TrainSettings
from forgeway.trainer.model.trained import TrainedModel
from tests.support.quantized import block_fp8, quantize
from tests.support.ranks import joined_ranks
from tests.support.training import save_byte_model

SHAPE = {"hidden_size": 512, "head_dim": 128, "num_experts": 16, "moe_intermediate_size": 512}


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def _load(ranks, folder, experts):
    train = TrainSettings(dtype="float32", lora_rank=4, expert_parallel=experts)
    with patch.object(TrainedModel, "_tune"):  # its forwards gather a layer, and hold activations
        return TrainedModel(folder, load_decoder, train=train, ranks=ranks)


def _peak(ranks, small, folder, experts):
    _load(ranks, small, experts)  # imports what loading needs
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    _load(ranks, folder, experts)
    return _status("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--layers", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        small = save_byte_model(Path(home, "small"), "qwen3_moe", num_experts=SHAPE["num_experts"])
        folder = save_byte_model(Path(home, "model"), "qwen3_moe", num_hidden_layers=options.layers, **SHAPE)
        quantize(folder, block_fp8((128, 128)))
        stored = Path(folder, "model.safetensors").stat().st_size
        whole = Path(f"{folder}-twin", "model.safetensors").stat().st_size
        print(f"The checkpoint has {stored / 1e6:.0f} MB, and the model {whole / 1e6:.0f} MB in FP32.\n")
        print("| Ranks | `expert_parallel` | A rank's peak | Against the first |\n|---|---|---|---|")
        first = None
        for count in options.ranks:
            for experts in sorted({1, count}):
                with joined_ranks(count) as run:  # anew, because an allocator keeps what was freed
                    peak = max(run(_peak, small, folder, experts))
                first = first or peak
                print(f"| {count} | {experts} | {peak / 1e6:.0f} MB | {peak / first:.0%} |", flush=True)


if __name__ == "__main__":
    main()
