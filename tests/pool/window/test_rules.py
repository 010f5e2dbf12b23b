"""The real rule functions, driven by a simulation in which everything happens in random order and the trainer crashes."""

import random
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forgeway.pool.window import rules

GROUPS = 60


@dataclass
class Simulation:
    capacity: int
    width: int
    batch_size: int
    rng: random.Random
    crash_rate: float = 0.0
    drop_rate: float = 0.0
    states: list = field(default_factory=list)
    sampled_at: list = field(default_factory=list)
    unpublished_at_admission: list = field(default_factory=list)
    trained: list = field(default_factory=list)
    """(position, lag), in the order of training."""
    past_head: list = field(default_factory=list)
    """How far behind the head each claim was."""
    step: int = 0
    live: int = 0
    stepping: bool = False

    def having(self, state):
        return [position for position, its in enumerate(self.states) if its == state]

    def run(self):
        # Each kind of event gets a speed of its own, so that any of them can be the bottleneck.
        speeds = {
            move: 10 ** self.rng.uniform(-2, 0)
            for move in ("admit", "finish", "claim", "start", "look_ahead", "commit", "publish")
        }
        while moves := self.moves():
            if self.rng.random() < self.crash_rate:
                self.crash()
            else:
                getattr(self, self.rng.choices(moves, [speeds[move] for move in moves])[0])()
        return self

    def moves(self):
        queue, claimed = self.queue(), len(self.having("claimed"))
        due = claimed == self.batch_size or (claimed and rules.may_flush(queue))
        possible = {
            "admit": len(self.states) < GROUPS and rules.may_admit(queue, self.capacity),
            "finish": queue.open,
            "claim": not self.stepping
            and claimed < self.batch_size
            and rules.next_claim(queue, self.width) is not None,
            "start": not self.stepping and due and rules.may_step(self.step - self.live),
            "look_ahead": self.stepping
            and self.live == self.step
            and len(queue.claimed_ahead) < self.batch_size
            and rules.next_claim(queue, self.width) is not None,
            "commit": self.stepping,
            "publish": self.live < self.step,
        }
        return [move for move, allowed in possible.items() if allowed]

    def queue(self):
        return rules.Queue(self.having("open"), self.having("finished"), len(self.states), self.having("ahead"))

    def admit(self):
        self.states.append("open")
        self.sampled_at.append(self.live)
        self.unpublished_at_admission.append(self.step - self.live)

    def finish(self):
        # Mostly the newest, so that the oldest groups straggle.
        position = max(self.rng.choices(self.having("open"), k=2))
        self.states[position] = "dropped" if self.rng.random() < self.drop_rate else "finished"

    def claim(self, state="claimed"):
        position = rules.next_claim(self.queue(), self.width)
        assert self.states[position] == "finished"
        self.past_head.append(position - min(self.having("open") + self.having("finished")))
        self.states[position] = state

    def look_ahead(self):
        self.claim("ahead")

    def start(self):
        self.stepping = True

    def commit(self):
        for position in self.having("claimed"):
            self.states[position] = "trained"
            self.trained.append((position, self.step - self.sampled_at[position]))
        self.states = ["claimed" if state == "ahead" else state for state in self.states]
        self.step, self.stepping = self.step + 1, False

    def publish(self):
        self.live = self.step

    def crash(self):
        self.states = ["finished" if state in ("claimed", "ahead") else state for state in self.states]
        self.stepping = False


@st.composite
def runs(draw, width=None):
    capacity = draw(st.integers(1, 24))
    return Simulation(
        capacity=capacity,
        width=width or rules.width(capacity, draw(st.sampled_from([0.1, 0.3, 0.5, 1.0]))),
        batch_size=draw(st.integers(1, 8)),
        rng=random.Random(draw(st.integers(0, 2**32))),
        crash_rate=draw(st.sampled_from([0, 0.02])),
        drop_rate=draw(st.sampled_from([0, 0.3])),
    ).run()


@given(runs())
def test_nothing_is_taken_past_the_width(run):
    assert all(0 <= distance < run.width for distance in run.past_head)


@given(runs(width=1))
def test_a_width_of_one_is_strict_fifo(run):
    order = [position for position, _ in run.trained]
    assert order == sorted(order)


@given(runs())
def test_no_run_deadlocks_and_each_group_is_trained_once_or_dropped(run):
    assert sorted([position for position, _ in run.trained] + run.having("dropped")) == list(range(GROUPS))


@settings(max_examples=500)
@given(runs())
def test_lag_stays_within_the_bound(run):
    for position, lag in run.trained:
        unpublished = run.unpublished_at_admission[position]
        assert unpublished <= rules.MAX_UNPUBLISHED + 1
        assert lag <= 1 + (run.capacity + run.width - 2) // run.batch_size + unpublished


@pytest.mark.parametrize(("capacity", "fraction", "width"), [(32, 0.3, 9), (2, 0.3, 1), (100, 0.29, 29), (10, 1.0, 10)])
def test_the_width_is_the_fraction_as_typed(capacity, fraction, width):
    assert rules.width(capacity, fraction) == width
