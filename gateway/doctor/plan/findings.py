"""Holds the calculated memory against the cards, and says what does not fit and what would."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from forgeway.errors import ForgewayError
from forgeway.hub import UnknownQuantization, load_text_config
from forgeway.lora.families import load_family
from forgeway.settings import Settings

from .cards import GIB, Cards, Cluster
from .memory import CUDA_CONTEXT, Models, TrainerMemory, engine_memory, served_bytes, trained_parameters, trainer_memory
from .shape import CHECKED_FAMILIES, Shape

_DOUBLINGS = [2**power for power in range(1, 11)]


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "warning", "failed"]
    text: str


def plan(settings: Settings, cluster: Cluster) -> Iterator[Finding]:
    try:
        models = _read_models(settings)
    except ForgewayError as error:
        yield Finding("model", "failed", str(error))
        return
    context = cluster.context or models.policy.positions
    if context is None:
        raise ForgewayError(f"the config of {settings.model!r} gives no context length; name one with --context")
    yield from _model_findings(models, settings, context)
    if cluster.engine or not settings.engine.built_in:
        yield from _swap_findings(models, settings)
    if cluster.engine:
        yield _engine_finding(models, settings, cluster.engine, cluster.engine_share, context)
    if cluster.trainer:
        yield from _Trainer(models, settings, cluster.trainer, context, cluster.host_memory).findings()


def _read_models(settings: Settings) -> Models:
    train = settings.train
    teacher = train.reference_model
    if teacher == settings.model and train.lora_rank:
        teacher = None  # it is the policy with its adapter switched off
    return Models(
        _read_shape(settings.model, "`model` (or --model)"),
        load_family(settings.model),
        _read_shape(teacher, "train.reference_model") if teacher else None,
        _read_shape(train.draft_model, "train.draft_model") if train.draft_model else None,
    )


def _read_shape(source: str, setting: str) -> Shape:
    config = load_text_config(source, setting=setting)
    try:
        shape = Shape.of(config)
        if not (shape.layers and shape.parameters > 0):
            raise ValueError("it has no layers")
        return shape
    except UnknownQuantization as error:
        raise ForgewayError(
            f"the trainer cannot load {source!r}, because {error}; use a bfloat16, FP8 or MXFP4 checkpoint"
        ) from None
    except Exception as error:  # in other families, a size may be missing, None, 0, or a list with one for each layer
        cause = str(error).partition(". ")[0]
        raise ForgewayError(
            f"cannot plan for {source!r}, whose config describes layers that the plan does not know ({cause}); "
            "start the trainer instead, which measures its memory"
        ) from None


def _model_findings(models: Models, settings: Settings, context: int) -> Iterator[Finding]:
    policy, name = models.policy, settings.model
    sizes = f"{_count(policy.parameters)} parameters, and {_count(trained_parameters(models, settings))} are trained"
    yield Finding("model", "ok", f"{name} has {sizes}; the plan is calculated for calls of {context:,} tokens")
    if policy.family not in CHECKED_FAMILIES:
        text = f"the plan takes this {policy.family} for a Llama or a Mixtral; compare the count with the model's card"
        yield Finding("model", "warning", text)
    if policy.positions and context > policy.positions:
        text = f"it has only {policy.positions:,} positions; lower --context, or extend them in its config"
        yield Finding("model", "failed", text)


def _swap_findings(models: Models, settings: Settings) -> Iterator[Finding]:
    """The trainer refuses these at its start, if its engines are vLLM."""
    cause = "is quantized, and vLLM cannot swap trained full weights into it; use an unquantized copy"
    if models.policy.quantization and not settings.train.lora_rank:
        yield Finding("model", "failed", f"it {cause}, or LoRA")
    if models.draft and models.draft.quantization:
        yield Finding("model", "failed", f"train.draft_model {cause}")


def _engine_finding(models: Models, settings: Settings, cards: Cards, share: float, context: int) -> Finding:
    policy, available = models.policy, cards.memory * share

    def divides(count: int) -> bool:
        return policy.heads % count == 0 and (policy.kv_heads % count == 0 or count % policy.kv_heads == 0)

    def calls_that_fit(count: int) -> int:
        memory = engine_memory(models, settings, count, context)
        return int((available - memory.before_any_call) // max(memory.call, 1))

    counts = [count for count in range(1, policy.heads + 1) if divides(count)]
    if cards.count not in counts:
        cause = f"vLLM cannot divide the model's {policy.heads} attention heads among {cards.count} cards"
        return Finding("engine", "failed", f"{cause}; give one engine {_one_of(list(map(str, counts)))}")

    memory = engine_memory(models, settings, cards.count, context)
    needs = (
        f"on {cards}, a card has {_size(available)}: weights take {_size(memory.weights)}, adapters "
        f"{_size(memory.adapters)}, and a call's cache {_size(memory.call)}"
    )
    if (calls := calls_that_fit(cards.count)) > 0:
        return Finding("engine", "ok", f"{needs}; calls of that length that fit at once: {calls:,}")
    fixes = [f"give it {count} cards" for count in counts if calls_that_fit(count) > 0][:1] or ["use larger cards"]
    if memory.before_any_call < available:
        fixes.append("shorten --context and vLLM's --max-model-len")
    if memory.before_any_call + memory.call - memory.adapters < available:
        fixes.append("lower train.lora_rank")
    return Finding("engine", "failed", f"{needs}. No such call fits; {_one_of(fixes)}")


@dataclass(frozen=True)
class _Trainer:
    models: Models
    settings: Settings
    cards: Cards
    context: int
    host_memory: float | None

    @property
    def memory(self) -> TrainerMemory:
        return trainer_memory(self.models, self.settings, self.cards.count, self.context)

    @property
    def available(self) -> float:
        share = self.settings.train.gpu_memory_fraction or 1
        return min(share * self.cards.memory, self.cards.memory - CUDA_CONTEXT)

    @property
    def fits_the_cards(self) -> bool:
        return self.memory.working <= self.memory.room_for_tokens(self.available)

    @property
    def fits_the_host(self) -> bool:
        return self.host_memory is None or self.memory.host(self.available) <= self.host_memory

    def findings(self) -> Iterator[Finding]:
        if problems := list(self._layout_problems()):
            yield from (Finding("trainer", "failed", problem) for problem in problems)
            return
        memory = self.memory
        needs = (
            f"on {self.cards}, a card has {_size(self.available)}: weights and optimizer take {_size(memory.state)}, "
            f"buffers {_size(memory.buffers)}, and a call at least {_size(memory.working)}"
        )
        if not self.fits_the_cards:
            yield Finding("trainer", "failed", f"{needs}. That does not fit; {self._fixes()}")
            return
        yield Finding("trainer", "ok", needs)

        host = f"the trainer needs {_size(memory.host(self.available))} of host memory for each card"
        if offloaded := memory.offloaded(self.available):
            host += f", since {_size(offloaded)} of a call's activations are moved there, which is slower"
        if self.fits_the_host:
            yield Finding("host", "ok", host)
        else:
            yield Finding("host", "failed", f"{host}. That does not fit; {self._fixes()}")

        trained = trained_parameters(self.models, self.settings)
        served = served_bytes(self.models, self.settings)
        yield Finding("disk", "ok", f"each step writes {_size(served)}, and a checkpoint {_size(12 * trained)} more")

    def _layout_problems(self) -> Iterator[str]:
        policy, train = self.models.policy, self.settings.train
        for name, ranks in (("expert_parallel", train.expert_parallel), ("context_parallel", train.context_parallel)):
            if self.cards.count % ranks:
                yield f"train.{name} is {ranks}; make it divide the number of cards, {self.cards.count}"
        if train.expert_parallel > 1 and not (policy.experts and policy.can_spread_experts):
            yield "the model has no experts that can be spread over ranks; set train.expert_parallel to 1"
        elif policy.experts % train.expert_parallel:
            yield f"train.expert_parallel is {train.expert_parallel}; make it divide the {policy.experts} experts"
        if train.context_parallel > 1 and policy.is_recurrent:
            yield "the model has recurrent layers, whose tokens cannot be divided; set train.context_parallel to 1"
        elif policy.heads % train.context_parallel:
            yield f"train.context_parallel is {train.context_parallel}; make it divide the {policy.heads} heads"

    def _fixes(self) -> str:
        """For each thing that a user can change, the smallest change that is enough."""
        train = self.settings.train
        more_cards = [replace(self, cards=replace(self.cards, count=self.cards.count * times)) for times in _DOUBLINGS]
        changes = [
            {f"set train.context_parallel to {n}": self._with(context_parallel=n) for n in _DOUBLINGS},
            {f"set train.expert_parallel to {n}": self._with(expert_parallel=n) for n in _DOUBLINGS},
            {f"use {each.cards.count} cards": each for each in more_cards},
            {"use LoRA": self._with(lora_rank=train.lora_rank or 16)},
            {f"keep calls to {n:,} tokens": replace(self, context=n) for n in (2**power for power in range(20, 9, -1))},
        ]
        fixes = [fix for tries in changes for fix in [fix for fix, trainer in tries.items() if trainer.works][:1]]
        if fixes:
            return _one_of(fixes)
        for trainer in more_cards:
            for ranks in _DOUBLINGS:
                if trainer._with(context_parallel=ranks).works:
                    return f"use {trainer.cards.count} cards, with train.context_parallel set to {ranks}"
        return "use hosts with more memory" if self.fits_the_cards else "use larger cards"

    @property
    def works(self) -> bool:
        return not any(self._layout_problems()) and self.fits_the_cards and self.fits_the_host

    def _with(self, **train: Any) -> "_Trainer":
        changed = self.settings.train.model_copy(update=train)
        return replace(self, settings=self.settings.model_copy(update={"train": changed}))


def _one_of(choices: list[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)}, or {last}" if others else last


def _size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB / 10 else f"{size / 2**20:.0f} MiB"


def _count(parameters: float) -> str:
    return f"{parameters / 1e9:,.1f} billion" if parameters >= 1e9 else f"{parameters / 1e6:.3g} million"
