"""The operators that an Atlas A2 or A3 leaves to its slow AI CPU, from the lists in CANN's ops-math and ops-nn."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_FLOATS = {torch.float16, torch.bfloat16, torch.float32}
_ON_AI_CORE = {
    "constant_pad_nd": {*_FLOATS, torch.int8, torch.int32},
    "cumsum": {*_FLOATS, torch.int32},
    "index_add": {*_FLOATS, torch.int16, torch.int32},
    "scatter": {*_FLOATS, torch.int8, torch.uint8, torch.int32},
    "sort": _FLOATS,
    "sum": {*_FLOATS, torch.int32, torch.int64},
}


class AiCpu(TorchDispatchMode):
    """Collects such calls, as in "cumsum of torch.int64"."""

    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__.rstrip("_")
        dtype = name in _ON_AI_CORE and (result[0] if name == "sort" else result).dtype
        if dtype and dtype not in _ON_AI_CORE[name]:
            self.calls.add(f"{name} of {dtype}")
        return result
