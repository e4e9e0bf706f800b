"""Writes down the kernels that torch is asked to run."""

import math
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mc2.estimate.events import Kernel, Matmul, issued

_MATMULS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
_NO_KERNEL = ("aten::empty", "aten::new_empty", "aten::detach", "aten::_unsafe_view", "aten::lift")
_COPIES = ("aten::copy_", "aten::_foreach_copy_", "aten::cat", "aten::clone", "aten::sum", "aten::add", "aten::index")


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out, name = func(*args, **kwargs), func.name()
        if name.startswith(_MATMULS):
            issued.append(matmul_of(*[arg for arg in args if isinstance(arg, Tensor)][-2:]))
            if not out.is_contiguous():  # CANN's matmuls fill a dense block, and copy it
                issued.append(Kernel(2 * out.nbytes, is_copy=True))
        elif not func.is_view and not name.startswith(_NO_KERNEL):
            # Each result is counted once: an `out=` is also returned, and so is the first argument of a copy.
            touched = tree_leaves((args, None if "out" in kwargs else kwargs, None if "copy_" in name else out))
            moved = sum(each.nbytes for each in touched if isinstance(each, Tensor))
            issued.append(Kernel(moved, name.startswith(_COPIES)))
        return out


def matmul_of(a: Tensor, b: Tensor) -> Matmul:
    return Matmul(math.prod(a.shape[:-2]), a.shape[-2], a.shape[-1], b.shape[-1], a.itemsize)
