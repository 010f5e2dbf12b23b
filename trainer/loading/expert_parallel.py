"""Expert parallelism: each rank computes with some of a layer's experts, and the tokens travel to them.

A group is `size` consecutive ranks, which together compute with one copy of the experts. The ranks that have the same
experts in other groups shard them further, by FSDP. The exchange of tokens is transformers' own.

Invariants:
- The ranks of a group run a layer's experts equally often, in forward and in backward, because each run is a
  collective. So they recompute the same layers, and cut an MLP into equally many tiles.
- An expert's gradient is the mean over all ranks, as every other gradient is.
- A layer is one unit of FSDP, its experts included. So a trial that runs a gathered layer sets off none of FSDP's hooks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_common as fsdp
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers import PreTrainedModel
from transformers.distributed.expert_parallel import AllToAllEP

from forgeway.errors import ForgewayError

from ..ranks import Ranks

_GROUP = "group"


class ExpertParallel:
    def __init__(self, decoder: PreTrainedModel, size: int, ranks: Ranks) -> None:
        self._unsplit = _experts_of(decoder)
        _check(self._unsplit, size, ranks, decoder.config.model_type)
        self._mesh = _mesh(ranks, size)
        self._copies = fsdp.FSDPMeshInfo(self._mesh["copies"], shard_mesh_dim=0)

    def split(self, layer: nn.Module) -> None:
        """Keep this rank's part of the layer's experts, and of their adapter. Call it before FSDP takes the layer."""
        group, alone = self._mesh[_GROUP], self._mesh["alone"]
        for experts in [module for module in layer.modules() if module in self._unsplit]:
            self._unsplit.remove(experts)
            for owner, name, weight in _parameters(experts):
                part = distribute_tensor(weight.detach(), group, [Shard(0)], src_data_rank=None)
                setattr(owner, name, nn.Parameter(part, requires_grad=weight.requires_grad))
            vars(experts)["num_experts"] = _count(experts) // group.size()
            exchanges = _Exchanges(AllToAllEP(experts, group, alone), AllToAllEP(experts, alone, alone))
            vars(experts)["forward"] = partial(_run_experts, experts, exchanges)

    def placement(self, weight: nn.Parameter) -> Any:
        """For FSDP's `shard_placement_fn`."""
        return fsdp.ShardPlacementResult(Shard(0), self._copies) if isinstance(weight, DTensor) else None


@cache
def _mesh(ranks: Ranks, size: int) -> DeviceMesh:
    """One for all of a trainer's models, since each new process group takes buffers and threads, and is never freed."""
    # transformers' exchange also asks for the ranks that have the same tokens, and here each rank has its own.
    shape, names = (ranks.size // size, size, 1), ("copies", _GROUP, "alone")
    return init_device_mesh(ranks.device.type, shape, mesh_dim_names=names)


@contextmanager
def without_exchange(layer: nn.Module) -> Iterator[None]:
    """Inside, a gathered layer has only plain weights, and takes part in no collective.

    Each token goes to experts of this rank, in place of those that the router chose. That is the work and the memory
    of an evenly loaded rank, which is all that a trial needs.
    """
    with _plain_weights(layer, lambda weight: nn.Parameter(weight.to_local().detach(), weight.requires_grad)):
        yield


def gathered_elements(weight: Tensor) -> int:
    """How much of a sharded weight a rank holds while it computes with it."""
    if isinstance(weight, DTensor) and _GROUP in (weight.device_mesh.mesh_dim_names or ()):
        return weight.numel() // weight.device_mesh[_GROUP].size()
    return weight.numel()


class _Exchanges(NamedTuple):
    in_group: AllToAllEP
    alone: AllToAllEP


# The sizes of what is exchanged depend on the tokens, so no graph could hold them.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_experts(
    experts: nn.Module, exchanges: _Exchanges, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    output: Tensor
    if isinstance(next(experts.parameters()), DTensor):
        with _plain_weights(experts, _own_part):
            output = exchanges.in_group(hidden_states, top_k_index, top_k_weights)
    else:
        output = exchanges.alone(hidden_states, top_k_index % _count(experts), top_k_weights)
    return output.to(hidden_states.dtype)


def _own_part(weight: DTensor) -> Tensor:
    """Its gradient is a sum over the group's tokens, and FSDP averages only over the copies."""
    part: Tensor = weight.to_local()
    if part.requires_grad and torch.is_grad_enabled():
        size = weight.device_mesh.size()
        part.register_hook(lambda gradient: gradient / size)
    return part


@contextmanager
def _plain_weights(module: nn.Module, plain: Callable[[DTensor], Any]) -> Iterator[None]:
    split = [(owner, name, weight) for owner, name, weight in _parameters(module) if isinstance(weight, DTensor)]
    for owner, name, weight in split:
        owner._parameters[name] = plain(weight)
    try:
        yield
    finally:
        for owner, name, weight in split:
            owner._parameters[name] = weight  # type: ignore[assignment]


def _parameters(module: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    return [(owner, *named) for owner in module.modules() for named in owner.named_parameters(recurse=False)]


def _experts_of(decoder: PreTrainedModel) -> set[nn.Module]:
    """The modules that transformers' plan for the model sends tokens to."""
    patterns = [pattern for pattern, style in decoder.ep_plan.items() if style == "ep_dispatch_experts"]
    return {module for name, module in decoder.named_modules() if any(fnmatchcase(name, each) for each in patterns)}


def _count(experts: nn.Module) -> int:
    return len(next(experts.parameters()))


def _check(modules: set[nn.Module], size: int, ranks: Ranks, family: str) -> None:
    setting = f"train.expert_parallel is {size}"
    if not modules or any(len(weight) != _count(experts) for experts in modules for weight in experts.parameters()):
        raise ForgewayError(
            f"{setting}, but this {family} model has no experts that can be spread over ranks; "
            "leave it at 1, which still shards all weights over the ranks"
        )
    counts = {_count(experts) for experts in modules}
    if ranks.size % size or any(count % size for count in counts):
        fitting = [each for each in range(1, ranks.size + 1) if all(n % each == 0 for n in (ranks.size, *counts))]
        raise ForgewayError(
            f"{setting}, but it must divide both the number of ranks ({ranks.size}) and of experts ({min(counts)}); "
            f"set it to {' or '.join(map(str, fitting))}, or start another number of ranks with torchrun"
        )
    if not hasattr(fsdp, "ShardPlacementResult"):
        raise ForgewayError(f"{setting}, which torch {torch.__version__} cannot do; install torch 2.13 or later")
