"""Ranks that are started once, and then run one function after another."""

import os
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import contextmanager

import torch

from forgeway.trainer.ranks import Ranks
from forgeway.up.ports import free_port
from tests.support.training import rank_processes

_joined = []


@contextmanager
def joined_ranks(count, seconds=600):
    """Gives `run(work, *args)`, which returns what `work(ranks, *args)` gave on each rank."""
    with rank_processes(count) as processes:

        def results(jobs):
            done, waiting = wait(jobs, seconds, FIRST_EXCEPTION)
            if waiting:  # they would wait for the rank that failed, in a collective
                for process in list(processes._processes.values()):
                    process.kill()
                for job in done:
                    job.result()
                raise TimeoutError("the ranks did not finish; they may be in different collectives")
            return [job.result() for job in jobs]

        def run(work, *args):
            by_rank = dict(results([processes.submit(_work, work, *args) for _ in range(count)]))
            return [by_rank[rank] for rank in range(count)]

        port = free_port()
        results([processes.submit(_join, rank, count, port) for rank in range(count)])
        yield run


def _join(rank, count, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    _joined.append(Ranks.join())


def _work(work, *args):
    [ranks] = _joined
    ranks.compute.gather(None)  # so that no process takes two of the jobs
    return ranks.rank, work(ranks, *args)
