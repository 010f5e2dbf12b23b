"""A taskset for verifiers: double a number."""

import verifiers.v1 as vf

__all__ = ["Doubles"]


class DoubleData(vf.TaskData):
    number: int


class Double(vf.Task[DoubleData]):
    @vf.reward
    async def correct(self, trace):
        return float(int(trace.last_reply) == 2 * self.data.number)  # it raises on a reply that is no number


class DoublesConfig(vf.TasksetConfig):
    first: int = 1


class Doubles(vf.Taskset[Double, DoublesConfig]):
    def load(self):
        for number in range(self.config.first, self.config.first + 20):
            yield Double(DoubleData(prompt=f"Double {number}.", number=number), self.config.task)
