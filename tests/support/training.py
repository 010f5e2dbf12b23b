"""A tiny model with its own tokenizer, groups put straight into the pool, and trainers to run on them."""

import asyncio
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from forgeway.ids import new_id
from forgeway.pool import GroupRequest, NewCall
from forgeway.settings import as_environment
from forgeway.trainer.learner import Learner
from forgeway.trainer.loop import train
from forgeway.trainer.main import lead
from forgeway.trainer.rank_calls import AllRanks
from forgeway.trainer.ranks import Ranks
from forgeway.types import Call, Episode, Group
from tests.support.forked import start_command
from tests.support.tiny_models import tiny_model

CPU = Ranks(torch.device("cpu"))
VOCABULARY = 259
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_byte_model(folder, family="llama", seed=0, **config):
    """A random decoder whose tokens are bytes, with a ChatML template."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHATML)
    fast.save_pretrained(folder)
    tiny_model(family, seed, **{"vocab_size": VOCABULARY} | config).save_pretrained(folder)
    return str(folder)


def random_group(seed, *, episodes=3, turns=2):
    """Episodes that share a prompt, with rewards that differ. The same seed gives the same tokens."""
    rng = random.Random(seed)

    def ids(least, most):
        return [rng.randrange(3, VOCABULARY) for _ in range(rng.randint(least, most))]

    prompt, made = ids(10, 20), []
    for number in range(episodes):
        calls, length = [], 0
        for turn in range(turns):
            new_ids, completion = ids(2, 5) if turn else prompt, ids(2, 9)
            call = Call(
                id=f"call-{seed}-{number}-{turn}",
                base_id=calls[-1].id if calls else None,
                base_tokens=length,
                new_ids=new_ids,
                completion_ids=completion,
                logprobs=[-rng.uniform(4, 9) for _ in completion],
                temperature=rng.choice([0.6, 1.0]),
            )
            calls.append(call)
            length += len(new_ids) + len(completion)
        made.append(Episode(id=f"episode-{seed}-{number}", reward=number + rng.random(), calls=calls))
    return Group(id=f"group-{seed}", task=f"task-{seed}", episodes=made)


def with_prompts(episode):
    held = []
    for call in episode.calls:
        prompt = held[: call.base_tokens] + call.new_ids
        held = prompt + call.completion_ids
        yield prompt, call


async def add_group(pool, group):
    """Admit the group, store its calls and score its episodes, as a gateway would. Returns its id in the pool."""
    group_id = await pool.admission.admit(GroupRequest(task=group.task, size=len(group.episodes)))
    opened = (await pool.admission.describe(group_id))["episodes"]
    for episode, slot in zip(group.episodes, opened, strict=True):
        ids = {None: None} | {call.id: new_id("call") for call in episode.calls}
        for call in episode.calls:
            stored = NewCall(
                id=ids[call.id],
                episode_id=slot["id"],
                protocol="chat",
                base_id=ids[call.base_id],
                base_tokens=call.base_tokens,
                history=b"",
                tools_digest=b"",
                tools=[],
                new_messages=[],
                new_ids=call.new_ids,
                sampling={"temperature": call.temperature},
                completion_ids=call.completion_ids,
                logprobs=call.logprobs,
                finish_reason=call.finish_reason,
                excluded=call.excluded,
            )
            await pool.calls.store(stored)
        await pool.episodes.finish(slot["id"], reward=episode.reward)
    return group_id


async def rows(pool, sql):
    return [tuple(row) for row in await pool._database.fetch(sql)]


async def until(pool, condition, seconds=120):
    """Wait for an SQL condition."""
    async with asyncio.timeout(seconds):
        while not (await rows(pool, f"SELECT {condition}"))[0][0]:
            await asyncio.sleep(0.03)


async def publish(pool):
    """Stand in for the gateway, which makes the newest version live."""
    while True:
        async with pool._database.transaction() as tx:
            await tx.run("SELECT FROM _experiment FOR UPDATE")
            if newest := await tx.value("SELECT max(version) FROM _versions WHERE state IN ('pending', 'promoted')"):
                await tx.run("UPDATE _versions SET state = 'retired' WHERE state IN ('live', 'pending', 'promoted')")
                await tx.run("UPDATE _versions SET state = 'live' WHERE version = :newest", newest=newest)
        await asyncio.sleep(0.03)


def with_train(settings, **train):
    return settings.model_copy(update={"train": settings.train.model_copy(update=train)})


def new_learner(settings, path=None):
    return Learner(settings, CPU, path and str(path))


async def run_trainer(settings, job=train, **overrides):
    """The trainer's own code, in this process."""
    settings = with_train(settings, **overrides)
    await lead(settings, job, AllRanks(settings, CPU))


@contextmanager
def trainer_process(settings, *command, **overrides):
    """`python COMMAND`, or else `forgeway trainer`. `process.output()` is what it has printed."""
    with tempfile.NamedTemporaryFile() as log:
        environment = os.environ | as_environment(with_train(settings, **overrides)) | {"OMP_NUM_THREADS": "1"}
        options = {"env": environment, "stdout": log, "stderr": log}
        if command:
            process = subprocess.Popen([sys.executable, *command], **options)
        else:
            process = start_command(["trainer"], **options)
        process.output = Path(log.name).read_text
        try:
            yield process
        finally:
            process.terminate()  # torchrun passes it on to its ranks
            process.wait(60)


def trainer_forks():
    """A context whose processes are forked from one that has imported the trainer, and has not run it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "forgeway.trainer.main", "transformers.models.llama.modeling_llama"])
    return context


def rank_processes(count):
    return ProcessPoolExecutor(count, trainer_forks())


class Died(Exception):
    pass


def before_call(monkeypatch, owner, name, number, act):
    """Runs `act` before the function's call of that number."""
    original, calls = getattr(owner, name), []

    def wrapped(*args, **kwargs):
        calls.append(1)
        if len(calls) == number:
            act()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapped)


def die():
    raise Died


async def exit_status(process):
    return await asyncio.to_thread(process.wait, 300)


def read_state(folder):
    """The whole tensors in a checkpoint's `state` folder, as torch's own reader joins them."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    entries = sorted(reader.read_metadata().state_dict_metadata.items())
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries}
    dcp.load(state, storage_reader=reader, no_dist=True)
    return state


def read_weights(folder):
    return [
        (key.removeprefix("weight:"), each) for key, each in read_state(folder).items() if key.startswith("weight:")
    ]


def saved_weights(path):
    return torch.cat([weight.flatten() for _, weight in read_weights(Path(path) / "state")])
