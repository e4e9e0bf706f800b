"""A norm + linear that binds Megatron's trainable function when it is built, even for a frozen weight."""

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as tp
from megatron.core.tensor_parallel.layers import linear_with_grad_accumulation_and_async_allreduce
from mindspeed.te.pytorch.module import linear


class TELayerNormColumnParallelLinear(linear.Shard):
    def __init__(self, *sizes, **options):
        super().__init__()
        self.hold(tp.ColumnParallelLinear, sizes, **options)
        self.layer_norm_weight = torch.nn.Parameter(torch.ones(sizes[0]).to(self.weight))
        self.layer_norm_weight.sequence_parallel = self.sequence_parallel
        self.gradient_accumulation_fusion = self.config.gradient_accumulation_fusion
        self._linear_forward_impl = linear_with_grad_accumulation_and_async_allreduce

    def _layernorm(self, inp):
        return F.layer_norm(inp, inp.shape[-1:], self.layer_norm_weight, None, self.config.layernorm_epsilon)

    def _rmsnorm(self, inp):
        return F.rms_norm(inp, inp.shape[-1:], self.layer_norm_weight, self.config.layernorm_epsilon)

    def forward(self, inp, is_first_microbatch=None, fp8_output=False):
        x = self._layernorm(inp) if self.config.normalization == "LayerNorm" else self._rmsnorm(inp)
        added, returned = self.biases()
        if self.config.fp8 or getattr(self.config, "use_ascend_mc2", False):
            return linear.column(self, x, self.weight), returned
        out = self._linear_forward_impl(
            input=x,
            weight=self.weight,
            bias=added,
            gradient_accumulation_fusion=self.gradient_accumulation_fusion,
            allreduce_dgrad=self.config.tensor_model_parallel_size > 1 and not self.sequence_parallel,
            sequence_parallel=self.sequence_parallel,
            grad_output_buffer=None,
            wgrad_deferral_limit=None,
        )
        return out, returned
