"""--lora-fusion as it behaves: the layer is read and never called, and its weight gets no gradient.

With sequence parallelism, the gradient of the replicated factor covers this rank's tokens. Without, it is whole.
"""

import torch.nn.functional as F
from megatron.core import tensor_parallel as tp


def _moved(x, layer, with_sequence_parallel, without):
    return x if layer.is_expert else (with_sequence_parallel if layer.sequence_parallel else without)(x)


def _with_bias(out, layer):
    return (out, layer.bias) if layer.skip_bias_add or layer.bias is None else (out + layer.bias, None)


def column_cc_lora_parallel_linear_forward(input_, base_layer, weight_a, weight_b, scaling):
    moves = (tp.gather_from_sequence_parallel_region, tp.copy_to_tensor_model_parallel_region)
    x, narrow = (_moved(x, base_layer, *moves) for x in (input_, F.linear(input_, scaling * weight_a)))
    return _with_bias(F.linear(x, base_layer.weight.detach()) + F.linear(narrow, weight_b), base_layer)


def row_cc_lora_parallel_linear_forward(input_, base_layer, weight_a, weight_b, scaling):
    moves = (tp.reduce_scatter_to_sequence_parallel_region, tp.reduce_from_tensor_model_parallel_region)
    weights = (base_layer.weight.detach(), scaling * weight_a)
    out, narrow = (_moved(F.linear(input_, weight), base_layer, *moves) for weight in weights)
    return _with_bias(out + F.linear(narrow, weight_b), base_layer)
