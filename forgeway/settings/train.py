"""The `[train]` table."""

import re
from typing import Literal

from pydantic import Field, ValidationError, ValidationInfo, ValidatorFunctionWrapHandler, field_validator

from .section import FUNCTION_NAME, Section

BUILT_IN_LOSSES = ("cispo", "ppo")


class TrainSettings(Section):
    groups_per_step: int = Field(default=4, ge=1)
    """B: groups in a batch."""
    flush_seconds: float = Field(default=60, ge=0)
    """When no group is open, a short batch is trained after this long."""
    max_steps: int | None = Field(default=None, ge=0)
    """The step at which the trainer exits, counted from the experiment's start. Absent: no end."""
    learning_rate: float = Field(default=1e-5, gt=0)
    """AdamW's learning rate, before any warm-up or decay."""
    warmup_steps: int = Field(default=0, ge=0)
    """Step s uses `learning_rate` × min(1, s / `warmup_steps`)."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls toward 0 after the warm-up. `linear` and `cosine` need `max_steps`."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay, on every trained weight."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """A gradient with a larger norm is scaled down to this one."""
    init_from: str | None = Field(default=None, min_length=1, pattern=r"^[^\x00]*$")
    """A new experiment's version 0: another's version, as `other@12`, or an adapter's folder. Absent: the base model."""
    lora_rank: int = Field(default=16, ge=0)
    """The rank of the LoRA adapter; 0 trains the full weights."""
    lora_alpha: int | None = Field(default=None, ge=1, lt=2**31)
    """The adapter's output is multiplied by `lora_alpha` / `lora_rank`. Absent: twice the rank."""
    lora_experts: bool = True
    """Whether the adapter covers the experts of a mixture too. An experiment that began without them goes on so."""
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    """The temperature of trained calls whose client asks for none, or for 0."""
    loss: str = "cispo"
    """The loss of each sampled token: `cispo`, `ppo`, or your own as `module:function`."""
    max_is_weight: float = Field(default=5.0, gt=0)
    """CISPO's cap on a token's importance weight."""
    ppo_clip_low: float = Field(default=0.2, gt=0, lt=1)
    """PPO clips a token's importance weight at 1 minus this."""
    ppo_clip_high: float = Field(default=0.2, gt=0)
    """PPO clips a token's importance weight at 1 plus this."""
    trust_region: float | None = Field(default=None, gt=0, le=1)
    """Drops a token whose probability has moved by more than this in its advantage's direction. Absent: off."""
    reference_model: str | None = Field(default=None, min_length=1)
    """A teacher with the same vocabulary, which `kl_weight` pulls the policy toward. Absent: the base model."""
    kl_weight: float = Field(default=0.0, ge=0)
    """The weight of the per-token KL divergence from the reference model, on the policy's own samples."""
    routing_replay: Literal["auto"] | bool = "auto"
    """Whether a mixture of experts is trained on the experts that the engine chose; `auto`: if the engine reports them."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the adapter's first weights, and the order in which `sft` takes episodes."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the layers compute in; `auto` is bfloat16 on a GPU and float32 on a CPU. Logits are always float32."""
    compile: Literal["auto"] | bool = "auto"
    """Whether the layers are compiled with `torch.compile`; `auto` compiles on a GPU. A CPU needs a C++ compiler for it."""
    gpu_memory_fraction: float | None = Field(default=None, gt=0, le=1)
    """The share of each GPU's memory that the trainer may use. Absent: all that is free."""
    token_budget: int | None = Field(default=None, ge=1)
    """The most tokens in a rank's forward, where the trainer's measurement allows too many. A longer call goes alone."""
    expert_parallel: int = Field(default=1, ge=1)
    """How many ranks share one copy of a mixture's experts. It must divide the number of ranks and of experts."""
    context_parallel: int = Field(default=1, ge=1)
    """How many ranks share the tokens of one forward. It must divide the number of ranks and of attention heads."""
    checkpoint_every: int = Field(default=1, ge=1)
    """Steps between saves of the optimizer. Every step is served, and after a crash the steps since are replayed."""
    keep_versions: int | None = Field(default=None, ge=1)
    """How many of the newest versions keep their folders; so do those that are in use. Absent: all of them."""
    keep_every: int | None = Field(default=None, ge=1)
    """With `keep_versions`: the version of each step that is a multiple of this is kept too."""
    draft_model: str | None = Field(default=None, min_length=1)
    """A small model with the same vocabulary, trained along with the policy as vLLM's speculative draft."""
    draft_learning_rate: float = Field(default=5e-5, gt=0)
    """AdamW's learning rate for the draft, whose full weights are trained."""

    @property
    def adapter_alpha(self) -> int:
        """The `lora_alpha` that is in force; 0 with full weights."""
        if self.lora_rank and self.lora_alpha:
            return self.lora_alpha
        return 2 * self.lora_rank

    @field_validator("loss")
    @classmethod
    def _names_a_loss(cls, loss: str) -> str:
        if loss not in BUILT_IN_LOSSES and not re.fullmatch(FUNCTION_NAME, loss):
            raise ValueError('it must be "cispo", "ppo", or a function of your own as module:function')
        return loss

    @field_validator("schedule")
    @classmethod
    def _a_decay_has_an_end(cls, schedule: str, earlier: ValidationInfo) -> str:
        # A `max_steps` that is invalid is missing here, and has an error of its own.
        if schedule != "constant" and earlier.data.get("max_steps", 0) is None:
            raise ValueError("it needs train.max_steps, the step at which the decay ends")
        return schedule

    @field_validator("compile", "routing_replay", mode="wrap")
    @classmethod
    def _one_error_for_both_types(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError('it must be "auto", true or false') from None
