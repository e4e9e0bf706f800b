"""What the parts of the fake share."""

import torch

A2, A3, ASCEND_950, FIRST_910 = 223, 253, 260, 104


class Refused(RuntimeError):
    pass


def require(condition, rule):
    if not condition:
        raise Refused(rule)


def is_on_cpu(tensor):
    """Every tensor is really on the CPU. This tells those that would be there on a real machine too."""
    return _has_memory(tensor) and getattr(tensor.untyped_storage(), "is_on_cpu", False)


def place(tensor, on_cpu):
    if _has_memory(tensor):
        tensor.untyped_storage().is_on_cpu = on_cpu
    return tensor


def _has_memory(tensor):
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.is_cpu
