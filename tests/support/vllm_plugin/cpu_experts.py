"""A vLLM plugin for tests, with which its CPU build 0.32 serves a mixture of experts as a GPU's does.

vLLM finds it by the dist-info folder beside it, when this folder is on PYTHONPATH: see `running_vllm_with_experts`.
It runs in vLLM's environment, and patches that version's internals.

The loading of adapters, the store of routes and the wire format stay vLLM's own. The experts' arithmetic does not, so
no test that uses this says anything about vLLM's GPU kernels.
"""

from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

NO_ADAPTER = -1
"""The slot of a token that the base model serves."""


@cache  # vLLM may load its plugins more than once in a process
def register():
    compute_experts_in_torch()
    route_by_sigmoid()
    keep_adapters_off_base_requests()
    return_routes()


def compute_experts_in_torch():
    """With LoRA on, vLLM picks a Triton kernel even on a CPU. Its CPU kernel also breaks when weights are reloaded."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

    class TorchExperts(LoRAExpertsMixin, CPUUnquantizedExperts):
        def process_weights_after_loading(self, layer):
            """The weights stay as they are loaded, where the CPU kernel would repack them."""

        def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **_):
            slots = torch.full((len(hidden_states),), NO_ADAPTER)
            if self._lora_context is not None:
                slots = self._lora_context.punica_wrapper.token_lora_indices[: len(hidden_states)]
            slots = slots[:, None].expand_as(topk_ids)
            total = torch.zeros_like(output)  # `output` may share memory with `hidden_states`
            for slot, expert in set(zip(slots.flatten().tolist(), topk_ids.flatten().tolist(), strict=True)):
                tokens, choices = torch.where((slots == slot) & (topk_ids == expert))
                gate_up = self.project("w13", w1, self.w1_bias, hidden_states[tokens], slot, expert)
                rows = self.project("w2", w2, self.w2_bias, activate(activation.value, gate_up), slot, expert)
                total.index_add_(0, tokens, rows * topk_weights[tokens, choices, None].to(rows.dtype))
            output.copy_(total)

        def project(self, name, weights, biases, rows, slot, expert):
            outputs = torch.nn.functional.linear(rows, weights[expert], None if biases is None else biases[expert])
            if slot == NO_ADAPTER:
                return outputs
            # The gate and the up projection have a pair each, or one together if the adapter came fused.
            all_a, all_b = (getattr(self._lora_context, f"{name}_lora_{side}_stacked") for side in "ab")
            updates = [rows @ a[slot, expert].T @ b[slot, expert].T for a, b in zip(all_a, all_b, strict=True)]
            return outputs + torch.cat(updates, dim=-1)

    def select(moe_config):
        return UnquantizedMoeBackend.CPU, TorchExperts

    unquantized_fused_moe_method.select_unquantized_moe_backend = select


def activate(activation, gate_up):
    if activation == "swigluoai":  # gpt-oss, whose gate and up outputs take turns
        gate, up = gate_up[:, 0::2].clamp(max=7), gate_up[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    assert activation == "silu", f"this plugin does not compute {activation}"
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def route_by_sigmoid():
    """The CPU's router takes a sigmoid only together with groups of experts, so MiniMax-M2's become one group."""
    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

    @around(CPURouter, "__init__")
    def in_one_group(initialize, router, *args, **kwargs):
        initialize(router, *args, **kwargs)
        if router.scoring_func == "sigmoid" and not router.use_grouped_topk:
            router.use_grouped_topk, router.num_expert_group, router.topk_group = True, 1, 1


def keep_adapters_off_base_requests():
    """The CPU's LoRA uses `NO_ADAPTER` as an index, so a base request in a mixed batch gets the last slot's adapter."""
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    stock_shrink = lora_ops.bgmv_shrink

    def shrink(inputs, lora_a, output, slots, scaling=1.0):
        stock_shrink(inputs, lora_a, output, slots, scaling)
        output[slots == NO_ADAPTER] = 0

    lora_ops.bgmv_shrink = punica_cpu.bgmv_shrink = shrink


def return_routes():
    """Only vLLM's second model runner, which needs Triton, calls its recorder of routes. Make the CPU's call it."""
    from vllm.config import VllmConfig
    from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    @around(VllmConfig, "_verify_aux_output_compatibility")
    def accept_the_cpu_runner(verify, config):
        with mock.patch.object(VllmConfig, "use_v2_model_runner", True):
            verify(config)

    @around(CPUModelRunner, "initialize_kv_cache")
    def make_the_recorder(initialize, runner, kv_cache_config, *args, **kwargs):
        initialize(runner, kv_cache_config, *args, **kwargs)
        runner.route_recorder = None
        if runner.vllm_config.aux_output_config.enabled:
            runner.route_recorder = get_aux_output_connector(runner.model, runner.vllm_config, kv_cache_config)

    @around(CPUModelRunner, "execute_model")
    def begin_a_step(execute, runner, step, *args, **kwargs):
        if runner.route_recorder:
            runner.route_recorder.begin_step(step.aux_output_connector_metadata)
        return execute(runner, step, *args, **kwargs)

    @around(CPUModelRunner, "sample_tokens")
    def attach_the_routes(sample, runner, *args, **kwargs):
        output = sample(runner, *args, **kwargs)
        if runner.route_recorder and output and output.req_ids:
            output.aux_output_connector_output = routes_of_step(runner, output)
        return output


def routes_of_step(runner, output):
    requests = len(output.req_ids)
    # The fields of the second runner's batch that the recorder reads.
    batch = SimpleNamespace(
        req_ids=output.req_ids,
        query_start_loc_np=runner.query_start_loc.np.copy(),
        num_computed_tokens_np=runner.input_batch.num_computed_tokens_cpu[:requests].copy(),
    )
    sampled = np.array([len(ids) for ids in output.sampled_token_ids])
    rejected_drafts = np.zeros(requests, dtype=int)
    pending = runner.route_recorder.prepare_output(batch)
    pending.enqueue_cpu_copy(sampled, rejected_drafts)
    return pending.process_output()


def around(owner, method):
    """Replace a method by the decorated function, which gets the original as its first argument."""

    def replace(wrapper):
        original = getattr(owner, method)
        setattr(owner, method, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return replace
