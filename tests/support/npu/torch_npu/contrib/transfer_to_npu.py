"""Like the real one: importing this makes torch.cuda answer for the NPU, and turns "nccl" into "hccl".

Like the real one, it leaves torch.cuda.nvtx and torch.cuda.default_generators as they are.
"""

import functools

import torch
import torch.distributed as dist

from .. import _device, npu


def _with_hccl(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        def renamed(value):
            return value.replace("nccl", "hccl") if type(value) is str else value

        kwargs.pop("device_id", None)
        return function(*map(renamed, args), **{name: renamed(value) for name, value in kwargs.items()})

    return call


_answers = {
    name: value
    for name, value in vars(npu).items()
    if hasattr(torch.cuda, name) and callable(value) and not name.startswith("_")
}
vars(torch.cuda).update(_answers)
vars(torch.cuda.random).update({name: _answers[name] for name in vars(torch.cuda.random).keys() & _answers.keys()})
_device.names.append("cuda")
torch.Tensor.cuda, torch.Tensor.is_cuda = torch.Tensor.npu, torch.Tensor.is_npu
torch.nn.Module.cuda = torch.nn.Module.npu
torch.jit.script = lambda function, *args, **kwargs: function
dist.init_process_group = _with_hccl(dist.init_process_group)
dist.distributed_c10d._new_group_with_tag = _with_hccl(dist.distributed_c10d._new_group_with_tag)
