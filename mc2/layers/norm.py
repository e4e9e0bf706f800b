"""LayerNorm and RMSNorm as a Megatron config describes them, in plain torch."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

from mc2.core.errors import Mc2ValueError


@dataclass(frozen=True)
class Normalization:
    eps: float
    zero_centered_gamma: bool

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """An RMSNorm if ``bias`` is None. Of the activations, autograd keeps only ``x``."""
        is_one_kernel = bias is not None and not self.zero_centered_gamma and x.dtype == weight.dtype
        if is_one_kernel or not torch.is_grad_enabled():
            return self._compute(x, weight, bias)
        return checkpoint(self._compute, x, weight, bias, use_reentrant=False, preserve_rng_state=False)

    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result_dtype = weight.dtype
        if self.zero_centered_gamma or x.dtype != weight.dtype or bias is None:
            # In 16 bits, 1 + gamma would lose most of gamma, and an older torch sums an RMSNorm's squares in 16 bits.
            dtype = torch.promote_types(x.dtype, torch.float32)
            x, weight = x.to(dtype), weight.to(dtype) + self.zero_centered_gamma
            bias = None if bias is None else bias.to(dtype)
        if bias is None:
            return F.rms_norm(x, weight.shape, weight, self.eps).to(result_dtype)
        return F.layer_norm(x, weight.shape, weight, bias, self.eps).to(result_dtype)


def norm_parameters(config: Any, size: int, sequence_parallel: bool) -> tuple[Parameter, Parameter | None]:
    if config.normalization not in ("LayerNorm", "RMSNorm"):
        raise Mc2ValueError(f"normalization must be LayerNorm or RMSNorm, not {config.normalization!r}.")
    device = None if config.use_cpu_initialization else torch.cuda.current_device()

    def filled(value: float) -> Parameter:
        parameter = Parameter(torch.full((size,), value, dtype=config.params_dtype, device=device))
        vars(parameter)["sequence_parallel"] = sequence_parallel  # Megatron then sums its gradient over the group
        return parameter

    weight = filled(0.0 if config.layernorm_zero_centered_gamma else 1.0)
    return weight, filled(0.0) if config.normalization == "LayerNorm" else None


class Norm(torch.nn.Module):
    """A separate norm module, built as Megatron builds one."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__()
        self._normalization = Normalization(eps, config.layernorm_zero_centered_gamma)
        self.weight, self.bias = norm_parameters(config, hidden_size, config.sequence_parallel)

    def forward(self, x: Tensor) -> Tensor:
        return self._normalization(x, self.weight, self.bias)
