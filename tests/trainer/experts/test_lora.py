"""LoRA on experts: its arithmetic, and that every reader of its files finds the trainer's policy."""

import logging
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from forgeway.engine.lora import read_adapter, use_adapter
from forgeway.engine.vllm_command import vllm_command
from forgeway.engine.weights import load_model
from forgeway.errors import ForgewayError
from forgeway.gateway.engines.probes import compare_canary, mean_gap
from forgeway.lora.families import engine_module, load_family
from forgeway.modeling.expert_lora import PROJECTIONS, adapted_forward, factor_shapes, find_experts
from forgeway.settings import Settings, TrainSettings
from forgeway.trainer.checkpoint.export import export_weights
from forgeway.trainer.model.adapter import with_adapter, without_adapter
from forgeway.types import CANARY_FOLDER, Version
from tests.support.mixtures import MIXTURES, mixture_settings, train_a_step
from tests.support.tiny_models import tiny_model
from tests.support.training import add_group, random_group, run_trainer, with_train

ADAPTER = "adapter_model.safetensors"
QUICK = ("qwen3_moe", "gpt_oss", "granitemoe")
WRAPPED = "qwen3_5_moe"
EVERY_FAMILY = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in (*MIXTURES, WRAPPED)]


@pytest.fixture(scope="module", params=EVERY_FAMILY)
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    settings = mixture_settings(folder, request.param)
    learner, probe = train_a_step(settings, folder / "v1")
    version = Version(version=1, state="live", name="v1", path=str(folder / "v1"), lora_rank=3, probe=probe)
    return SimpleNamespace(
        family=request.param,
        settings=settings,
        learner=learner,
        probe=probe,
        version=version,
        folder=folder / "v1",
        engine=load_model(settings.model),
    )


def logprobs(model, ids):
    with torch.no_grad():
        every = model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1)
    return every[range(len(ids) - 1), ids[1:]].tolist()


def served(trained, folder):
    with use_adapter(read_adapter(folder, trained.engine)):
        return logprobs(trained.engine, trained.probe.ids)


def edited(folder, to, edit):
    """A copy of the adapter whose tensors are `edit(tensors)`."""
    to.mkdir()
    shutil.copy(folder / "adapter_config.json", to)
    save_file(edit(load_file(folder / ADAPTER)), to / ADAPTER)
    return to


@pytest.mark.parametrize(("family", "rank"), [("qwen3_moe", 1), ("qwen3_moe", 8), ("gpt_oss", 11)])
def test_the_factored_experts_give_the_output_and_gradients_of_experts_with_merged_weights(family, rank):
    torch.manual_seed(0)
    experts = next(iter(find_experts(tiny_model(family)).values()))
    experts.config._experts_implementation = "eager"
    for weight in experts.parameters():
        weight.detach().normal_(std=0.2)  # biases start at zero
    factors = {name: (torch.randn(shape) / 8).requires_grad_() for name, shape in factor_shapes(experts, rank).items()}
    hidden, weights = torch.randn(9, 32, requires_grad=True), torch.rand(9, 2, requires_grad=True)
    index = torch.tensor([0, 2, 3])[torch.rand(9, 3).argsort()[:, :2]]  # expert 1 gets no token

    merged = {}
    for name in PROJECTIONS:
        update = 2.0 * factors[f"{name}_lora_B"] @ factors[f"{name}_lora_A"]
        merged[name] = getattr(experts, name) + (update.mT if experts.is_transposed else update)
    expected = torch.func.functional_call(experts, merged, (hidden, index, weights))
    found = adapted_forward(experts, factors, 2.0, hidden, index, weights)

    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    inputs, direction = [hidden, weights, *factors.values()], torch.randn_like(found)
    gradients = [torch.autograd.grad(output, inputs, direction) for output in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_built_in_engine_serves_a_version_and_its_canary_with_the_trainers_logprobs(trained, tmp_path):
    probe = trained.probe
    assert logprobs(trained.engine, probe.ids) == pytest.approx(probe.base_logprobs, abs=1e-3)
    assert served(trained, trained.folder) == pytest.approx(probe.logprobs, abs=1e-3)
    assert served(trained, trained.folder / CANARY_FOLDER) == pytest.approx(probe.canary_logprobs, abs=1e-3)

    def drop_experts(tensors):
        return {key: tensor for key, tensor in tensors.items() if ".experts." not in key}

    assert mean_gap(served(trained, edited(trained.folder, tmp_path / "part", drop_experts)), probe.logprobs) > 0.01


def test_an_engine_that_drops_any_kind_of_module_fails_the_canary(trained, tmp_path):
    probe, canary = trained.probe, trained.folder / CANARY_FOLDER

    def kind_of(key):
        return "experts" if ".experts." in key else engine_module(key.partition(".lora_")[0])

    assert compare_canary(probe.base_logprobs, served(trained, canary), probe) is None
    for kind in set(map(kind_of, load_file(canary / ADAPTER))):

        def drop(tensors, kind=kind):
            return {key: tensor for key, tensor in tensors.items() if kind_of(key) != kind}

        problem = compare_canary(probe.base_logprobs, served(trained, edited(canary, tmp_path / kind, drop)), probe)
        assert f"without {kind} than" in problem


def test_vllm_is_told_of_every_module_that_is_adapted(trained):
    def told(settings):
        words = vllm_command(settings, host="127.0.0.1", port=8000).arguments
        return set(words[words.index("--lora-target-modules") + 1 : words.index("--api-server-count")])

    assert told(trained.settings) >= trained.probe.canary_logprobs_without.keys() >= {"experts", "o_proj"}
    assert told(with_train(trained.settings, lora_experts=False)) == told(trained.settings) - {"experts"}


def test_a_merged_export_has_the_trainers_logprobs(trained, tmp_path):
    export_weights(trained.settings.model, trained.version, tmp_path, merge=True, dtype="float32")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert logprobs(merged, trained.probe.ids) == pytest.approx(trained.probe.logprobs, abs=1e-3)


def test_an_exported_adapter_loads_in_peft_or_says_that_it_does_not(trained, tmp_path):
    said = export_weights(trained.settings.model, trained.version, tmp_path, merge=False, dtype="float32")
    torch.testing.assert_close(load_file(tmp_path / ADAPTER), load_file(trained.folder / ADAPTER), atol=0, rtol=0)
    kind = AutoModelForImageTextToText if trained.family == WRAPPED else AutoModelForCausalLM
    base = kind.from_pretrained(trained.settings.model)
    if load_family(trained.settings.model).experts.loads_in_peft:
        assert "a PEFT adapter" in said
        loaded = PeftModel.from_pretrained(base, tmp_path)
        assert logprobs(loaded, trained.probe.ids) == pytest.approx(trained.probe.logprobs, abs=1e-3)
    else:
        assert "PEFT would load it without its experts" in said and "--merge" in said
        with pytest.warns(UserWarning, match="missing adapter keys"):
            PeftModel.from_pretrained(base, tmp_path)


def test_the_files_read_back_as_the_trainers_parameters(trained):
    policy = trained.learner.policy
    torch.testing.assert_close(dict(policy.files.read(trained.folder)), policy.parameters, atol=0, rtol=0)


def test_the_reference_is_the_base_model_in_the_experts_too(trained):
    with without_adapter(trained.learner.policy.module):
        assert trained.learner.snapshot().logprobs == pytest.approx(trained.probe.base_logprobs, abs=1e-5)
    assert trained.learner.snapshot().logprobs == trained.probe.logprobs


@pytest.mark.parametrize("trained", ["qwen3_moe"], indirect=True)
def test_an_adapter_with_its_own_a_for_each_up_projection_is_served_too(trained, tmp_path):
    def same_product(tensors):
        scales = {"up_proj.lora_A": 2.0, "up_proj.lora_B": 0.5}
        return {key: tensor * scales.get(".".join(key.split(".")[-3:-1]), 1) for key, tensor in tensors.items()}

    found = served(trained, edited(trained.folder, tmp_path / "own", same_product))
    assert found == pytest.approx(trained.probe.logprobs, abs=1e-3)


@pytest.mark.parametrize("trained", ["qwen3_moe"], indirect=True)
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: {k: t for k, t in tensors.items() if ".experts.2.up" not in k}, "lacks 2.up_proj.lora_A"),
        (lambda tensors: {k: t[:-1] if ".experts." in k else t for k, t in tensors.items()}, "do not fit"),
        (lambda tensors: tensors | {k.replace("s.3.", "s.4."): t.clone() for k, t in tensors.items()}, "do not fit"),
    ],
)
def test_an_adapter_whose_experts_are_not_the_models_is_refused(trained, tmp_path, edit, words):
    with pytest.raises(ForgewayError, match=words):
        read_adapter(edited(trained.folder, tmp_path / "odd", edit), trained.engine)


def test_the_experts_of_an_unlisted_family_are_left_alone_and_the_log_says_why(tmp_path, caplog):
    decoder = tiny_model("phimoe", num_local_experts=4)
    decoder.config.save_pretrained(tmp_path)
    with caplog.at_level(logging.WARNING):
        adapted = with_adapter(decoder, str(tmp_path), TrainSettings())
    assert "the experts are left alone" in caplog.text and "phimoe" in caplog.text
    assert not any("experts" in name for name, weight in adapted.named_parameters() if weight.requires_grad)
    assert "--lora-target-modules" not in vllm_command(Settings(model=str(tmp_path)), host="::1", port=8000).arguments


@pytest.mark.slow
def test_bfloat16_trains_the_experts_adapter_in_fp32(tmp_path):
    learner, probe = train_a_step(mixture_settings(tmp_path, dtype="bfloat16"), tmp_path / "v1")
    factors = [weight for name, weight in learner.policy.parameters.items() if "experts" in name]
    assert factors and all(weight.dtype == torch.float32 and weight.any() for weight in factors)
    engine = load_model(str(tmp_path / "model"))
    with use_adapter(read_adapter(tmp_path / "v1", engine)):
        assert mean_gap(logprobs(engine, probe.ids), probe.logprobs) < mean_gap(probe.base_logprobs, probe.logprobs) / 3


@pytest.mark.slow
async def test_an_experiment_keeps_the_adapter_that_it_began_with(new_pool, tmp_path):
    async def has_experts_after_a_step(pool, step, **train):
        await add_group(pool, random_group(step))
        await run_trainer(pool.settings, groups_per_step=1, max_steps=step, **train)
        return any(".experts." in key for key in load_file(Path((await pool.versions.newest()).path, ADAPTER)))

    model = mixture_settings(tmp_path).model
    without = await new_pool(model=model)
    assert not await has_experts_after_a_step(without, 1, lora_experts=False)
    assert not await has_experts_after_a_step(without, 2)

    default = await new_pool(model=model)
    assert await has_experts_after_a_step(default, 1)
    with pytest.raises(ForgewayError, match="lora_experts True, not False"):
        await run_trainer(default.settings, lora_experts=False)


async def test_an_experiment_of_release_0_1_leaves_the_experts_alone(new_pool):
    pool = await new_pool()
    assert not await pool.experiment.leaves_experts_alone()
    async with pool._database.transaction() as tx:
        await tx.run("UPDATE _experiment SET from_0_1 = true")
    assert await pool.experiment.leaves_experts_alone()
