"""Inject faults into a running Forgeway, then check that nothing was lost, mislabelled or trained twice."""

import argparse
import asyncio
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="there are 60 kinds")
    parser.add_argument("--only", default="", metavar="REGEX", help="inject only the kinds whose names match")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint-every", type=int, default=1, help="above 1, a restarted trainer replays steps")
    arguments = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("FORGEWAY_")]:
        del os.environ[name]
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    from tests.chaos.run import run  # torch reads the variables as it is imported

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what the run started is stopped
    home = Path(tempfile.mkdtemp(prefix="forgeway-chaos-"))
    print(f"The logs and the database are in {home}, which is kept if the run fails.", flush=True)
    checker = asyncio.run(
        run(
            home,
            count=arguments.faults,
            seed=arguments.seed,
            only=arguments.only,
            settings={"train.checkpoint_every": arguments.checkpoint_every},
        )
    )
    for name, figure in checker.figures.items():
        print(f"{figure:8,}  {name}")
    for what, found in checker.violations.items():
        print(f"FAILED: {len(found)} {what}: {list(found)[:5]}")
    if checker.violations:
        sys.exit(1)
    print("Every check passed.")
    shutil.rmtree(home)


if __name__ == "__main__":
    main()
