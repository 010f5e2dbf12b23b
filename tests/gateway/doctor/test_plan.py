"""The plan that `forgeway doctor` calculates from a model's config."""

import json
import re
import shlex

import pytest
import torch
import typer
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

from forgeway.engine import vllm_command
from forgeway.errors import ForgewayError
from forgeway.gateway.doctor import command
from forgeway.gateway.doctor.plan import Cards, Cluster, memory, plan
from forgeway.gateway.doctor.plan.cards import GIB
from forgeway.gateway.doctor.plan.shape import CHECKED_FAMILIES, Shape
from forgeway.lora.families import Family, load_family
from forgeway.settings import load_settings
from forgeway.trainer.model import layers, token_budget
from forgeway.trainer.model.trained import TrainedModel
from forgeway.trainer.ranks import Ranks
from tests.support.compose import ROOT
from tests.support.published_configs import PUBLISHED, save_config
from tests.support.tiny_models import tiny_model

QWEN_8B, QWEN_30B, MINIMAX = PUBLISHED


@pytest.fixture
def findings(tmp_path):
    def find(model, cluster, config=None, **train):
        folder = save_config(model, tmp_path, **(config or {}))
        settings = load_settings(None, {"model": folder} | {f"train.{name}": value for name, value in train.items()})
        return list(plan(settings, cluster))

    return find


def failures(findings):
    return {finding.check: finding.text for finding in findings if finding.result == "failed"}


def h100(count):
    return Cards(count, 80 * GIB)


@pytest.mark.parametrize("family", sorted(CHECKED_FAMILIES))
def test_the_count_of_parameters_is_that_of_transformers_model(family):
    config = AutoConfig.for_model(family, num_hidden_layers=4, vocab_size=1024, pad_token_id=None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert Shape.of(config).parameters == pytest.approx(model.num_parameters(), rel=0.005)


@pytest.mark.parametrize(("model", "billions"), [(QWEN_8B, 8.2), (QWEN_30B, 30.5), (MINIMAX, 228.7)])
def test_the_manuals_models_have_their_published_size(findings, model, billions):
    assert f"has {billions} billion parameters" in findings(model, Cluster(engine=h100(8)))[0].text


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "minimax_m2"])
def test_a_tokens_memory_and_the_adapters_size_are_close_to_what_the_trainer_measures(family, tmp_path):
    decoder = tiny_model(family, hidden_size=256, head_dim=64).bfloat16()
    shape = Shape.of(decoder.config)
    decoder.save_pretrained(tmp_path)
    settings = load_settings(None, {"model": str(tmp_path), "train.dtype": "bfloat16", "train.lora_rank": 4})
    model = TrainedModel(
        settings.model, lambda *_, **__: decoder, train=settings.train, ranks=Ranks(torch.device("cpu"))
    )

    trained = sum(weight.numel() for weight in model.parameters.values())
    models = memory.Models(shape, load_family(settings.model))
    assert memory.trained_parameters(models, settings) == trained
    model.files.write(tmp_path, ((name, weight.detach()) for name, weight in model.parameters.items()))
    written = load_file(tmp_path / "adapter_model.safetensors")
    assert memory.served_bytes(models, settings) == sum(tensor.nbytes for tensor in written.values())
    layer = shape.layers[-1]
    assert 2 * memory.checkpointed_values(shape, layer) == pytest.approx(model.footprint.checkpointed[-1], rel=0.1)
    assert 0.9 < 2 * memory.tiled_values(shape, layer) / model.footprint.tiled < 1.4


def test_the_rounded_copies_of_full_weights_on_one_card_are_what_the_trainer_measures(tmp_path):
    decoder = tiny_model("llama", hidden_size=256, head_dim=64).bfloat16()
    decoder.save_pretrained(tmp_path)
    settings = load_settings(None, {"model": str(tmp_path), "train.dtype": "bfloat16", "train.lora_rank": 0})
    model = TrainedModel(
        settings.model, lambda *_, **__: decoder, train=settings.train, ranks=Ranks(torch.device("cpu"))
    )
    models = memory.Models(Shape.of(decoder.config), Family())
    assert memory.rounded_copies(models, settings) == pytest.approx(model.footprint.fixed, rel=0.1)


def test_the_plans_constants_are_the_trainers_and_the_engines():
    for name in ("GPU_HEADROOM", "HOST_HEADROOM", "GPU_CHUNK", "WORKING_LAYERS"):
        assert getattr(memory, name) == getattr(token_budget, name)
    assert (memory.MLP_TILE, memory.ADAPTER_RANKS) == (layers.MLP_TILE, vllm_command._LORA_RANKS)
    assert f"--max-loras {memory.ADAPTER_SLOTS} " in str(
        vllm_command.vllm_command(load_settings(None), host="", port=1)
    )


def test_an_engines_memory_is_what_a_calculation_by_hand_gives(tmp_path):
    folder = save_config(MINIMAX, tmp_path)
    models = memory.Models(Shape.of(AutoConfig.from_pretrained(folder)), load_family(folder))
    settings = load_settings(None)
    four, sixteen = (memory.engine_memory(models, settings, cards, 1000) for cards in (4, 16))

    cache = 1000 * 62 * 2 * 8 * 128 * 2  # tokens, layers, keys and values, heads, channels, bytes
    assert (four.call, sixteen.call) == (cache / 4, cache / 8)  # sixteen cards hold each of the eight heads twice
    assert four.weights == pytest.approx(230e9 / 4, rel=0.005)


@pytest.mark.parametrize(
    ("model", "cards", "context", "train"),
    [
        (QWEN_8B, 1, 8192, {"lora_rank": 0}),
        (QWEN_30B, 4, 32768, {"lora_rank": 0}),
        (MINIMAX, 16, 196608, {"expert_parallel": 8}),
        (MINIMAX, 1, 196608, {"lora_rank": 0}),
    ],
)
def test_each_fix_that_is_named_for_the_trainer_makes_the_run_fit(findings, model, cards, context, train):
    (problem,) = failures(findings(model, Cluster(trainer=h100(cards), context=context), **train)).values()
    fixes = re.split(r", (?!with)", problem.partition("That does not fit; ")[2])
    assert fixes[0]
    for fix in fixes:
        changed = train | {name: int(ranks) for name, ranks in re.findall(r"train\.(\w+) (?:set )?to (\d+)", fix)}
        if "use LoRA" in fix:
            changed["lora_rank"] = 16
        more, shorter = re.search(r"use (\d+) cards", fix), re.search(r"to ([\d,]+) tokens", fix)
        cluster = Cluster(
            trainer=h100(int(more[1]) if more else cards),
            context=int(shorter[1].replace(",", "")) if shorter else context,
        )
        assert not failures(findings(model, cluster, **changed)), fix


@pytest.mark.parametrize(
    ("model", "cluster", "train", "check", "words"),
    [
        (MINIMAX, Cluster(engine=h100(2)), {}, "engine", "give it 8 cards"),
        (QWEN_8B, Cluster(engine=h100(3)), {}, "engine", "1, 2, 4, 8, 16, or 32"),
        (QWEN_8B, Cluster(engine=h100(1), engine_share=0.27), {}, "engine", "shorten --context"),
        (QWEN_8B, Cluster(trainer=h100(1)), {"gpu_memory_fraction": 0.2}, "trainer", "a card has 16.0 GiB"),
        (QWEN_8B, Cluster(trainer=h100(8), host_memory=8 * GIB), {"lora_rank": 0}, "host", "use 16 cards"),
        (QWEN_8B, Cluster(trainer=h100(1), host_memory=8 * GIB), {}, "host", "use 2 cards"),
        (MINIMAX, Cluster(trainer=h100(32), host_memory=1024, context=1024), {}, "host", "hosts with more memory"),
        (
            MINIMAX,
            Cluster(engine=h100(16), context=1024),
            {"lora_rank": 0},
            "model",
            "use an unquantized copy, or LoRA",
        ),
        (QWEN_8B, Cluster(trainer=h100(8)), {"expert_parallel": 2}, "trainer", "has no experts"),
        (QWEN_30B, Cluster(trainer=h100(6)), {"expert_parallel": 3}, "trainer", "divide the 128 experts"),
        (QWEN_30B, Cluster(trainer=h100(6)), {"context_parallel": 4}, "trainer", "the number of cards, 6"),
        (QWEN_30B, Cluster(trainer=h100(8), context=50_000), {}, "model", "only 40,960 positions"),
    ],
)
def test_what_does_not_fit_is_named_with_its_fix(findings, model, cluster, train, check, words):
    ((failed, text),) = failures(findings(model, cluster, **train)).items()
    assert failed == check and words in text, text


def test_a_quantization_that_the_trainer_refuses_fails_the_plan(findings):
    config = {"quantization_config": {"quant_method": "awq"}}
    assert "quantized with awq" in failures(findings(QWEN_8B, Cluster(trainer=h100(8)), config))["model"]


@pytest.mark.parametrize(
    "described", [{"quant_method": "fbgemm_fp8"}, {"quant_method": "compressed-tensors", "format": "float-quantized"}]
)
def test_each_kind_of_fp8_that_the_trainer_reads_takes_a_byte_a_weight_on_the_engine(findings, described):
    _, engine = findings(QWEN_8B, Cluster(engine=h100(1)), {"quantization_config": described})
    assert engine.result == "ok" and "weights take 8.8 GiB" in engine.text


@pytest.mark.parametrize("family", ["mamba", "gemma3n_text", "gemma4"])
def test_a_config_that_the_plan_cannot_read_is_a_finding(family, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    found = plan(load_settings(None, {"model": str(tmp_path)}), Cluster(trainer=h100(1)))
    assert "start the trainer instead" in failures(found)["model"]


def test_a_teacher_takes_memory_but_the_base_model_under_an_adapter_does_not(tmp_path):
    policy = Shape.of(AutoConfig.from_pretrained(save_config(QWEN_8B, tmp_path)))
    plain, with_kl = load_settings(None), load_settings(None, {"train.kl_weight": 0.1})
    models = memory.Models(policy, Family())
    alone = memory.trainer_memory(models, plain, 2, 1000).state
    assert memory.trainer_memory(models, with_kl, 2, 1000).state == alone
    assert memory.trainer_memory(models._replace(teacher=policy), with_kl, 2, 1000).state == alone + policy.parameters


@pytest.mark.parametrize("text", ["8", "H100", "0x80", "8x0", "8x-1", "8xnan", "", "9" * 5000 + "x80"])
def test_cards_that_cannot_be_read_get_an_example(text):
    with pytest.raises(ForgewayError, match="as in 8x80"):
        Cards.parse(text, "--trainer-gpus")


@pytest.mark.parametrize("text", ["8x80", "8 X 80GB", "8×80.0 GiB"])
def test_cards_are_read_as_people_write_them(text):
    assert Cards.parse(text, "--trainer-gpus") == h100(8)


def doctor(*arguments):
    app = typer.Typer()
    app.command("doctor")(command.doctor)
    return CliRunner().invoke(app, arguments)


def test_one_card_is_planned_with_each_sides_share_of_it(tmp_path):
    result = doctor(
        *("--model", save_config(QWEN_8B, tmp_path), "--context", "8192", "--host-memory", "32"),
        *("--engine-gpus", "1x80", "--engine-memory-fraction", "0.4"),
        *("--trainer-gpus", "1x80", "--set", "train.gpu_memory_fraction=0.55"),
    )
    assert result.exit_code == 0, result.output
    assert re.findall(r"a card has (\S+) GiB", result.stdout) == ["32.0", "44.0"]


def test_the_manuals_example_prints_what_the_manual_shows_and_fails(tmp_path):
    page = (ROOT / "docs/guides/large-models.md").read_text()
    flags, shown = re.search(r"```sh\nforgeway doctor (--model .*?)\n```\s+```\n(.*?)```", page, re.DOTALL).groups()
    folder = save_config(QWEN_8B, tmp_path)
    result = doctor(*shlex.split(flags.replace(QWEN_8B, folder)))
    assert result.exit_code == 1
    assert result.stdout.replace(folder, QWEN_8B).split() == shown.split()


def worked_settings():
    page = (ROOT / "docs/guides/large-models.md").read_text()
    return re.findall(r"```toml\n(model = .*?)```\s+```sh\nforgeway doctor (.*?)\n```", page, re.DOTALL)


def test_the_manuals_worked_settings_fit_their_cards(tmp_path):
    assert len(worked_settings()) == len(PUBLISHED)
    for (toml, flags), model in zip(worked_settings(), PUBLISHED, strict=True):
        assert model in toml
        (tmp_path / "forgeway.toml").write_text(toml.replace(model, save_config(model, tmp_path / "model")))
        result = doctor(*shlex.split(flags), "--json", "--strict", "--config", str(tmp_path / "forgeway.toml"))
        assert result.exit_code == 0, result.output
        assert [line["check"] for line in json.loads(result.stdout)] == ["model", "engine", "trainer", "host", "disk"]
