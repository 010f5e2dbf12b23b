"""`forgeway import` and `forgeway sft` on a file of trajectories, with a tiny random model and SmolLM2's tokenizer.

python -m benchmarks.offline gpt-4o-airline.json
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.vllm import save_tiny_llama


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trajectories", type=Path)
    path = parser.parse_args().trajectories
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_llama(Path(folder, "model"), max_position_embeddings=32768, initializer_range=0.02)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FORGEWAY_")}
        environment |= {"FORGEWAY_CONFIG": os.devnull, "FORGEWAY_TRAIN__LORA_RANK": "0"}
        for command in (["import", path], ["import", path], ["sft", "--learning-rate", "1e-2"]):
            options = ["--model", model, "--home", Path(folder, "home")]
            subprocess.run([sys.executable, "-m", "forgeway", *command, *options], env=environment, check=True)


if __name__ == "__main__":
    main()
