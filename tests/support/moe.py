"""One of Megatron's MoE layers with each kind of experts, and routing that a test can bend."""

import contextlib
import importlib
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from tests.support import fake_npu, models
from tests.support.pool import device

KINDS = ("sequential", "grouped", "te", "te-stacked")
OPTIONS = {
    "num_moe_experts": 8,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": 16,
    "moe_token_dispatcher_type": "alltoall",
    "moe_aux_loss_coeff": 0.01,
    "add_bias_linear": False,
    "gated_linear_unit": True,
    "activation_func": F.silu,
}


def _gmm(x, weights, counts, trans_b):
    return torch.cat([rows @ weight for rows, weight in zip(x.split(counts.tolist()), weights, strict=True)])


def use_kind(moe_spec, kind):
    """Give the spec of an MoE layer grouped experts. Their kernels, which need an accelerator, are plain torch."""
    from megatron.core import __version__
    from megatron.core.transformer.mlp import MLPSubmodules
    from megatron.core.transformer.moe import experts
    from megatron.core.transformer.spec_utils import ModuleSpec

    if kind == "sequential":
        return
    if not hasattr(experts, "GroupedMLP"):
        pytest.skip(f"in Megatron {__version__}, only TransformerEngine itself has grouped experts")
    if kind == "grouped":
        experts.gg.ops = experts.gg.grouped_gemm = types.SimpleNamespace(gmm=_gmm)
        moe_spec.submodules.experts = ModuleSpec(experts.GroupedMLP)
        return
    name = "mindspeed.te.pytorch.module.grouped_linear"
    file = Path(__file__).parent / "fakes" / f"{name.replace('.', '/')}.py"
    source = importlib.util.spec_from_file_location(name, file)
    source.loader.exec_module(stand_in := importlib.util.module_from_spec(source))
    cls = stand_in.MindSpeedTEGroupedLinear if kind == "te" else stand_in.MindSpeedTEPerformanceGroupedLinear
    row = type(cls.__name__, (cls,), {"is_column": False, "__module__": name})
    moe_spec.submodules.experts = ModuleSpec(
        experts.TEGroupedMLP, submodules=MLPSubmodules(linear_fc1=cls, linear_fc2=row)
    )


def build(kind="sequential", dtype=torch.float32, **options):
    """A GPT of one layer, whose MoE is ``layer_of(model)``. Each rank's experts are its own."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    options = {**OPTIONS, "num_layers": 1, "moe_shared_expert_intermediate_size": None, **options}
    spec = get_gpt_layer_local_spec(options["num_moe_experts"])
    use_kind(spec.submodules.mlp, kind)
    model = models.build("moe", spec=spec, dtype=dtype, **options)
    generator = torch.Generator().manual_seed(parallel_state.get_expert_tensor_and_model_parallel_rank())
    for layer in model.decoder.layers:
        if kind == "grouped":
            layer.mlp.experts.config = types.SimpleNamespace(**vars(model.config) | {"bf16": True})  # 0.16 asserts it
        for parameter in layer.mlp.experts.parameters():
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 5)
    return model


def layer_of(model):
    return model.decoder.layers[0].mlp


def favour(layer, chosen):
    """Route every token to these experts, as far as top-k allows."""
    gating, bias = layer.router.gating, torch.zeros(layer.config.num_moe_experts, device=device())
    bias[list(chosen)] = 20
    layer.router.gating = lambda x: gating(x) + bias.to(x.dtype)


def tokens(layer, length=12):
    x = torch.randn(length, 2, layer.config.hidden_size, generator=torch.Generator().manual_seed(dist.get_rank()))
    return x.to(device(), layer.config.params_dtype)


def results(layer, x, needs_input=True):
    """The output, and every gradient of a loss that differs from token to token."""
    layer.zero_grad()
    x = x.clone().requires_grad_(needs_input)
    out, _ = layer(x)
    out.backward(torch.linspace(-1, 1, out.numel()).view_as(out).to(out))
    gradients = {name: p.grad for name, p in layer.named_parameters() if p.requires_grad}
    return {"output": out.detach(), **({"input": x.grad} if needs_input else {}), **gradients}


@contextlib.contextmanager
def uneven_collectives():
    """What stock Megatron's expert tensor parallelism needs, and gloo lacks. No measurement sees their copies."""

    def everyones(value, group):
        dist.all_gather_object(values := [None] * group.size(), value, group)
        return values

    @_disable_current_modes()
    def all_gather(outputs, x, group):
        for out, part in zip(outputs, everyones(x.detach(), group), strict=True):
            out.copy_(part)

    @_disable_current_modes()
    def reduce_scatter(out, parts, group):
        out.copy_(sum(terms[group.rank()] for terms in everyones([part.detach() for part in parts], group)))

    with mock.patch.multiple(dist, all_gather=all_gather, reduce_scatter=reduce_scatter):
        yield


@contextlib.contextmanager
def sorting_kernels(layer, version=fake_npu.SCHEMA_VERSIONS[0], soc=fake_npu.A2):
    """Set the flag, and lead Megatron's fused ``permute`` and ``unpermute`` to the fake NPU."""
    from megatron.core.transformer.moe import moe_utils

    class Permute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, probs, routing_map, rows):
            out = fake.npu_moe_token_permute_with_routing_map(x, routing_map, probs=probs, num_out_tokens=rows)
            ctx.rest = out[2], routing_map, routing_map.shape[1], len(x), False
            return out

        @staticmethod
        def backward(ctx, grad, probs_grad, _):
            if not ctx.needs_input_grad[0]:  # MindSpeed's then drops the probabilities' gradient too
                return None, None, None, None
            return *fake.npu_moe_token_permute_with_routing_map_grad(grad, probs_grad, *ctx.rest), None, None

    class Unpermute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, index, shape):
            ctx.rest = index, index, None, None, None, False, shape
            return fake._npu_moe_token_unpermute_with_routing_map(rows, index, shape)[0]

        @staticmethod
        def backward(ctx, grad):
            return fake.npu_moe_token_unpermute_with_routing_map_grad(grad, *ctx.rest)[0], None, None

    kernels = {
        "fused_permute": lambda x, routes, num_out_tokens: Permute.apply(x, None, routes, num_out_tokens)[::2],
        "fused_permute_with_probs": lambda *inputs, num_out_tokens: Permute.apply(*inputs, num_out_tokens),
        "fused_unpermute": lambda rows, index, restore_shape, **_: Unpermute.apply(rows, index, restore_shape),
    }
    with (
        fake_npu.installed(soc) as fake,
        fake_npu.behind_real_schemas(fake, version),
        mock.patch.multiple(moe_utils, HAVE_TE=True, create=True, **kernels),
        mock.patch.object(layer.config, "moe_permute_fusion", True),
    ):
        yield fake
