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
# In quotes an item is the same tokens as in the tool call, so a small model can copy one that it has never spelled.
_QUESTIONS = ('How many "{}" are there?', 'How many "{}" do we have?', 'How many "{}" are in stock?')
_FIELDS = ("count", "shelf", "price", "sold")


@dataclass(frozen=True)
class Task:
    item: str
    question: str
    count: int
    record: str

    def stock(self, item: str) -> str:
        """The tool."""
        return self.record if item == self.item else "unknown item"

    def solved(self, looked_up: str | None, answer: str) -> bool:
        return looked_up == self.item and answer.strip().rstrip(".") == str(self.count)

    def reward(self, looked_up: str | None, answer: str) -> float:
        return 0.3 * (looked_up == self.item) + self.solved(looked_up, answer)


def draw(item: str, rng: random.Random) -> Task:
    """The record's fields come in any order, so the count must be found by its name."""
    values = dict(zip(_FIELDS, rng.sample(range(10, 100), len(_FIELDS)), strict=True))
    record = ", ".join(f"{name} {values[name]}" for name in rng.sample(_FIELDS, len(_FIELDS)))
    return Task(item, rng.choice(_QUESTIONS).format(item), values["count"], record)
