"""`forgeway init`.

Invariant: a file that exists is never changed.
"""

import json
import random
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from forgeway import ForgewayError

from ...demo.task import HELD_OUT_ITEMS, TRAINING_ITEMS

_TEMPLATES = Path(__file__).with_name("files")
_NEXT_STEPS = """
These teach a small model to name the last word of a list. Next{where}:
  forgeway run tasks.jsonl --rollout rollout:rollout --dry-run    # shows one episode
  python rollout.py                                               # trains, and evaluates on held-out.jsonl
Then put your own tasks and agent in their place."""


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write the files. It is made if need be.")] = Path(),
) -> None:
    """Write settings, tasks and a rollout function that train as they are. Files that exist are kept.

    Example:
      forgeway init my-project
    """
    files = {
        "forgeway.toml": (_TEMPLATES / "forgeway.toml").read_text(),
        "rollout.py": (_TEMPLATES / "rollout.py").read_text(),
        "tasks.jsonl": _tasks(TRAINING_ITEMS, count=48),
        "held-out.jsonl": _tasks(HELD_OUT_ITEMS, count=32),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            print(f"wrote {name}" if _create(folder / name, text) else f"kept {name}, which exists")
    except OSError as error:
        raise ForgewayError(f"cannot write to {folder}: {error.strerror}; name a folder of yours") from None
    print(_NEXT_STEPS.format(where="" if folder == Path() else f", in {shlex.quote(str(folder))}"))


def _tasks(words: Sequence[str], count: int) -> str:
    rng = random.Random(0)
    lists = [rng.sample(words, rng.randint(3, 5)) for _ in range(count)]
    return "".join(json.dumps({"prompt": f"{', '.join(one)}. Last word?", "answer": one[-1]}) + "\n" for one in lists)


def _create(path: Path, text: str) -> bool:
    try:
        with path.open("x") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True
