"""Megatron on CPU: what it asks of CUDA is answered by the CPU, or does nothing. Nothing here imports Megatron.

All of the process shares these replacements, so a call that works without CUDA must keep its result.
"""

import contextlib
import functools
import inspect
import logging
import re
import sys
from collections.abc import Callable
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch.jit._builtins import _register_builtin

from mc2.core import patch_state

from .without_cuda import is_megatrons

_FACTORIES = ("tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "empty_like")
_PROPERTIES = SimpleNamespace(name="cpu", gcnArchName="cpu", major=8, minor=0, total_memory=0)


def apply() -> None:
    if not patch_state.first_time("cpu"):
        return
    _patch_cuda_module()
    _patch_tensors()
    dist.init_process_group = _on_gloo(dist.init_process_group)
    dist.all_to_all_single = _with_listed_splits(dist.all_to_all_single)
    if torch.__version__ < "2.8":  # its gloo cannot scatter a list, as Megatron's MoE asks it to
        dist.reduce_scatter = _reduce_scatter
    # The CPU's generator stands in for the GPU's, so every draw would set off this warning.
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
        lambda record: not record.getMessage().startswith("CPU RNG state changed")
    )
    for name, hook in {
        "megatron.core.models.common.embeddings.rotary_pos_embedding": _patch_rope,
        "megatron.training.initialize": _patch_initialize,
    }.items():
        wrapt.register_post_import_hook(hook, name)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _Inert:
    """A stream or an event. On CPU, work is finished when its call returns."""

    __init__ = wait_stream = wait_event = wait = record = synchronize = _nothing

    def record_event(self, event: Any = None) -> Any:
        return event or _Inert()


def _patch_cuda_module() -> None:
    generator = {
        "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
        "set_rng_state": _set_rng_state,
        "manual_seed": _manual_seed,
    }
    vars(torch.cuda.random).update(generator)
    # Each replacement is an object of its own, because Dynamo tells torch's functions apart by identity.
    vars(torch.cuda).update(
        generator,
        current_device=lambda: "cpu",
        device_count=_device_count,
        set_device=lambda device: None,
        synchronize=lambda device=None: None,
        get_device_properties=lambda *args: _PROPERTIES,
        memory_stats=lambda *args, **kwargs: _NoMemory(),
        is_current_stream_capturing=lambda: False,
        Stream=_Inert,
        Event=type("Event", (_Inert,), {}),
        current_stream=lambda device=None: _Inert(),
        default_stream=lambda device=None: _Inert(),
        stream=lambda stream: contextlib.nullcontext(),
    )
    vars(torch.cuda.nvtx).update(range_push=lambda message: None, range_pop=lambda: None)


class _NoMemory(dict[str, int]):
    def __missing__(self, key: str) -> int:
        return 0


def _manual_seed(seed: int) -> None:
    # Other code expects the CPU's generator to be left alone.
    if is_megatrons(sys._getframe(1)):
        torch.default_generator.manual_seed(seed)


def _device_count() -> int:
    # Megatron and its scripts divide by the count. Installed libraries ask in order to choose a device.
    caller = sys._getframe(1)
    is_installed = re.search(r"\b(site|dist)-packages\b", caller.f_code.co_filename)
    return int(not is_installed or is_megatrons(caller) or caller.f_globals.get("__name__") == "__main__")


def _set_rng_state(new_state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.set_rng_state(new_state)


def _is_cuda(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


class _OnCpu(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """One of torch's functions, with the CPU in place of CUDA.

    It is equal to the original, since ``with torch.device(...)``, Dynamo and tensor subclasses look that up in tables.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 and _is_cuda(args[1]):  # tensor.to("cuda")
            args = (args[0], "cpu", *args[2:])
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return MethodType(self, instance) if instance is not None and hasattr(self.__wrapped__, "__get__") else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self

    __copy__ = __deepcopy__


def _stay(self: Any, *args: Any, **kwargs: Any) -> Any:
    return self


def _patch_tensors() -> None:
    for name in _FACTORIES:
        setattr(torch, name, factory := _OnCpu(getattr(torch, name)))
        _register_builtin(factory, f"aten::{name}")  # TorchScript goes by identity
    for name, method in {"to": _OnCpu(torch.Tensor.to), "cuda": _stay, "record_stream": _nothing}.items():
        setattr(torch.Tensor, name, method)
    torch.nn.Module.cuda = _stay  # type: ignore[method-assign]


def _on_gloo(init_process_group: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init_process_group)
    def init(backend: str | None = None, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("device_id", None)
        init_process_group("gloo" if backend in (None, "nccl", "hccl") else backend, *args, **kwargs)

    return init


def _with_listed_splits(all_to_all: Callable[..., Any]) -> Callable[..., Any]:
    # Megatron's MoE turns its split sizes into host values only if they are CUDA tensors.
    @functools.wraps(all_to_all)
    def call(*args: Any, **kwargs: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if isinstance(kwargs.get(name), torch.Tensor):
                kwargs[name] = kwargs[name].tolist()
        return all_to_all(*args, **kwargs)

    return call


def _reduce_scatter(
    output: torch.Tensor,
    input_list: list[torch.Tensor],
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    total = torch.cat([part.flatten() for part in input_list])
    work = dist.all_reduce(total, op, group, async_op=True)
    work.wait()
    output.copy_(total.split([part.numel() for part in input_list])[dist.get_rank(group)].view_as(output))
    return work if async_op else None


def _patch_rope(module: ModuleType) -> None:
    # It calls torch.device("cuda", current_device()). That class cannot be replaced for all of torch.
    torch_on_cpu = vars(module)["torch"] = ModuleType("torch")
    vars(torch_on_cpu).update(device=lambda *args: torch.device("cpu"), __getattr__=functools.partial(getattr, torch))


def _patch_initialize(module: ModuleType) -> None:
    initialize = module.initialize_megatron

    @functools.wraps(initialize)
    def initialize_megatron(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(initialize).bind(*args, **kwargs)
        call.arguments["allow_no_cuda"] = True
        return initialize(*call.args, **call.kwargs)

    vars(module)["initialize_megatron"] = initialize_megatron
