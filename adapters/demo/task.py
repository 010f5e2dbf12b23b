"""The task: look an item up with a tool, then say how many there are. Counts are random, so they cannot be learned."""

import random
from dataclasses import dataclass

TRAINING_ITEMS = (
    "apples", "pears", "lemons", "onions", "carrots", "eggs", "candles", "towels", "pillows", "plates", "spoons",
    "forks", "cups", "bowls", "bottles", "boxes", "chairs", "tables", "lamps", "clocks", "books", "pencils",
    "rulers", "stamps", "nails", "screws", "bricks", "ropes", "buckets", "brushes", "shirts", "socks", "gloves",
    "hats", "boots", "belts", "balls", "kites", "drums", "bells", "keys", "locks", "cables", "tires",
)  # fmt: skip
HELD_OUT_ITEMS = (
    "oranges", "peaches", "potatoes", "blankets", "knives", "jars", "desks", "mirrors", "notebooks", "envelopes",
    "bolts", "ladders", "jackets", "scarves", "whistles", "batteries",
)  # fmt: skip
_QUESTIONS = ("How many {} are there?", "How many {} do we have?", "How many {} are in stock?")


@dataclass(frozen=True)
class Task:
    item: str
    question: str
    shelf: int
    count: int

    def stock(self, item: str) -> str:
        """The tool."""
        return f"shelf {self.shelf}, count {self.count}" if item == self.item else "unknown item"

    def solved(self, looked_up: str | None, answer: str) -> bool:
        return looked_up == self.item and answer.strip().rstrip(".") == str(self.count)

    def reward(self, looked_up: str | None, answer: str) -> float:
        return 0.3 * (looked_up == self.item) + self.solved(looked_up, answer)


def draw(item: str, rng: random.Random) -> Task:
    return Task(item, rng.choice(_QUESTIONS).format(item), shelf=rng.randint(1, 9), count=rng.randint(10, 99))
