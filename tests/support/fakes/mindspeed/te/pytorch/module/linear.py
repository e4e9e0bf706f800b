"""Column and row linears that make their own transfers, as those of MindSpeed's core_r0.16.0 do."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as tp
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint


class Shard(torch.nn.Module):
    """Holds no group, and shares no base class with Megatron's layers. It starts with their weights."""

    def hold(self, kind, sizes, config, skip_bias_add=False, is_expert=False, **options):
        options = {name: options[name] for name in ("init_method", "bias", "input_is_parallel") if name in options}
        megatrons = kind(*sizes, config=config, skip_bias_add=skip_bias_add, **options)
        self.weight, self.bias, (self.input_size, self.output_size) = megatrons.weight, megatrons.bias, sizes
        self.config, self.skip_bias_add, self.is_expert = config, skip_bias_add, is_expert
        self.sequence_parallel = config.sequence_parallel
        self.fp8_meta = SimpleNamespace(is_fp8_enable=lambda: False)
        self.split = {"weight": 0, "bias": 0} if kind is tp.ColumnParallelLinear else {"weight": 1}

    def biases(self):
        """The one to add, and the one to return."""
        return (None, self.bias) if self.skip_bias_add else (self.bias, None)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        return make_sharded_tensors_for_checkpoint(self.state_dict(keep_vars=True), prefix, self.split, sharded_offsets)


def column(layer, x, weight):
    if layer.sequence_parallel:  # the real one drops the bias here too
        return F.linear(tp.gather_from_sequence_parallel_region(x), weight)
    return F.linear(tp.copy_to_tensor_model_parallel_region(x), weight, layer.biases()[0])


class TEColumnParallelLinear(Shard):
    def __init__(self, *sizes, **options):
        super().__init__()
        self.hold(tp.ColumnParallelLinear, sizes, **options)
        self.explicit_expert_comm = self.is_expert

    def forward(self, input_, weight=None):
        weight = self.weight if weight is None else weight
        return F.linear(input_, weight) if self.explicit_expert_comm else column(self, input_, weight), self.biases()[1]


class TERowParallelLinear(Shard):
    def __init__(self, *sizes, **options):
        super().__init__()
        self.hold(tp.RowParallelLinear, sizes, **options)
        self.explicit_expert_comm = self.is_expert

    def forward(self, input_):
        out, (added, returned) = F.linear(input_, self.weight), self.biases()
        if self.sequence_parallel and not self.explicit_expert_comm:
            out = tp.reduce_scatter_to_sequence_parallel_region(out)
        elif not self.explicit_expert_comm:
            out = tp.reduce_from_tensor_model_parallel_region(out)
        return out if added is None else out + added, returned
