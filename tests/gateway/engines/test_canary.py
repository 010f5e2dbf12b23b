"""An engine must apply the trainer's canary, since a barely trained adapter proves nothing."""

import shutil
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from forgeway.gateway.engines.probes import compare_canary, compare_with_trainer
from forgeway.trainer.step.batch import TrainBatch
from forgeway.types import CANARY_FOLDER
from tests.support.fleet import call, commit_version, reaches, release, until
from tests.support.scripted_engine import PROBE_IDS, save_scripted_version, scripted_logprobs
from tests.support.training import new_learner, random_group, save_byte_model

ADAPTER = "adapter_model.safetensors"


def barely_trained(folder):
    """A version whose logprobs are the base model's, with its canary."""
    plain = save_scripted_version(folder, "base")
    save_scripted_version(folder / CANARY_FOLDER, "canary")
    canary = scripted_logprobs(PROBE_IDS[:1], PROBE_IDS[1:], "canary")
    return {"folder": folder, "probe": replace(plain, canary_logprobs=canary)}


async def test_an_engine_that_ignores_adapters_serves_no_version_however_little_it_is_trained(start, new_engine):
    engine = new_engine("inert")
    fleet, pool = await start(engine)
    await reaches(pool, await commit_version(pool, **barely_trained(pool.settings.weights_dir / "v1")), "failed")
    assert "loads adapters but does not apply them" in await pool.versions.problem(1)
    assert (await call(fleet)).version == 0
    engine.faults.clear()
    await until(lambda: fleet.live_version == 1)


async def test_the_canary_is_tried_once_each_time_that_an_engine_joins(start, engine):
    fleet, pool = await start(engine)
    for name in ("v1", "v2"):
        await release(fleet, pool, **barely_trained(pool.settings.weights_dir / name))
    assert sum(body.get("lora_path", "").endswith(CANARY_FOLDER) for _, body in engine.log) == 1
    assert "canary" not in engine.adapters.values()
    engine.stop()
    engine.faults.add("inert")
    engine.start()
    await until(lambda: "does not apply them" in str(fleet.report()["problem"]))


def test_the_trainers_canary_tells_an_engine_that_applies_it_from_one_that_applies_part_or_none(new_settings, tmp_path):
    settings = new_settings({"model": save_byte_model(tmp_path / "model"), "train.lora_rank": 4})
    learner, version = new_learner(settings), tmp_path / "weights" / "v1"
    learner.gradient(TrainBatch.from_groups([random_group(0)], settings.reward))
    learner.update(1e-7)
    probe = learner.snapshot()
    assert learner.write(version) is None
    canary = load_file(version / CANARY_FOLDER / ADAPTER)
    assert canary.keys() == load_file(version / ADAPTER).keys()

    def logprobs(adapter=None):
        """As an engine in bfloat16 gives them."""
        model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.bfloat16)
        model = PeftModel.from_pretrained(model, adapter) if adapter else model
        with torch.no_grad():
            every = model.eval()(torch.tensor([probe.ids])).logits[0, :-1].float().log_softmax(-1)
        return every[range(len(probe.ids) - 1), probe.ids[1:]].tolist()

    attention_only = shutil.copytree(version / CANARY_FOLDER, tmp_path / "part")
    save_file({name: weight * ("mlp" not in name) for name, weight in canary.items()}, attention_only / ADAPTER)
    base = logprobs()
    assert probe.logprobs == pytest.approx(probe.base_logprobs, abs=1e-3)
    assert compare_with_trainer(base, probe, tolerance=0.2) is None
    assert compare_canary(base, logprobs(version / CANARY_FOLDER), probe) is None
    assert "does not apply them" in compare_canary(base, base, probe)
    assert "--lora-target-modules" in compare_canary(base, logprobs(attention_only), probe)
