"""Megatron on CPU: what it asks of CUDA is answered by the CPU, or does nothing. Nothing here imports Megatron.

All of the process shares these replacements, so a call that works without CUDA must keep its result.
"""

import contextlib
import functools
import inspect
import logging
import re
from collections.abc import Callable
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch.jit._builtins import _register_builtin

from mc2.core.origin import caller, is_megatrons
from mc2.core.patching import Feature, Patch, put

_FACTORIES = ("tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "empty_like")
_PROPERTIES = SimpleNamespace(name="cpu", gcnArchName="cpu", major=8, minor=0, total_memory=0)
FEATURE = Feature("Megatron on CPU")


def apply() -> None:
    if not FEATURE.is_applied:  # the CPU's generator serves as the GPU's, so every draw would set off this warning
        logger = logging.getLogger("megatron.core.tensor_parallel.random")
        logger.addFilter(lambda record: not record.getMessage().startswith("CPU RNG state changed"))
    FEATURE.apply()


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _Inert:
    """A stream or an event. On CPU, work is finished when its call returns."""

    __init__ = wait_stream = wait_event = wait = record = synchronize = _nothing

    def record_event(self, event: Any = None) -> Any:
        return event or _Inert()


class _NoMemory(dict[str, int]):
    def __missing__(self, key: str) -> int:
        return 0


def _manual_seed(seed: int) -> None:
    # Other code expects the CPU's generator to be left alone.
    if is_megatrons(caller()):
        torch.default_generator.manual_seed(seed)


def _device_count() -> int:
    # Megatron and its scripts divide by the count. Installed libraries ask in order to choose a device.
    frame = caller()
    is_installed = re.search(r"\b(site|dist)-packages\b", frame.f_code.co_filename)
    return int(not is_installed or is_megatrons(frame) or frame.f_globals.get("__name__") == "__main__")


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


def _factory_on_cpu(stock: Any) -> _OnCpu:
    _register_builtin(factory := _OnCpu(stock), f"aten::{stock.__name__}")  # TorchScript goes by identity
    return factory


@FEATURE.wraps("torch.distributed:init_process_group", "uses gloo")
def _init_on_gloo(stock: Callable[..., None], backend: str | None = None, *args: Any, **kwargs: Any) -> None:
    kwargs.pop("device_id", None)
    stock("gloo" if backend in (None, "nccl", "hccl") else backend, *args, **kwargs)


@FEATURE.wraps("torch.distributed:all_to_all_single", "Megatron's MoE turns only CUDA tensors into lists")
def _with_listed_splits(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for name in ("output_split_sizes", "input_split_sizes"):
        if isinstance(kwargs.get(name), torch.Tensor):
            kwargs[name] = kwargs[name].tolist()
    return stock(*args, **kwargs)


@FEATURE.wraps("torch.distributed:reduce_scatter", "an older gloo lacks it", when=lambda _: torch.__version__ < "2.8")
def _reduce_scatter(
    stock: Any,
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


def _only_cpu(stock: ModuleType) -> ModuleType:
    """The class torch.device cannot be replaced for all of torch, so one module gets a torch of its own."""
    ours = ModuleType("torch")
    vars(ours).update(device=lambda *args: stock.device("cpu"), __getattr__=functools.partial(getattr, stock))
    return ours


@FEATURE.wraps("megatron.training.initialize:initialize_megatron", "it insists on CUDA")
def _allowing_no_cuda(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.arguments["allow_no_cuda"] = True
    return stock(*call.args, **call.kwargs)


_GENERATOR = {
    "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
    "set_rng_state": _set_rng_state,
    "manual_seed": _manual_seed,
}
# Each replacement is an object of its own, because Dynamo tells torch's functions apart by identity.
_ANSWERS = {
    **{f"{module}:{name}": x for module in ("torch.cuda", "torch.cuda.random") for name, x in _GENERATOR.items()},
    "torch.cuda:current_device": lambda: "cpu",
    "torch.cuda:device_count": _device_count,
    "torch.cuda:set_device": lambda device: None,
    "torch.cuda:synchronize": lambda device=None: None,
    "torch.cuda:get_device_properties": lambda *args: _PROPERTIES,
    "torch.cuda:memory_stats": lambda *args, **kwargs: _NoMemory(),
    "torch.cuda:is_current_stream_capturing": lambda: False,
    "torch.cuda:Stream": _Inert,
    "torch.cuda:Event": type("Event", (_Inert,), {}),
    "torch.cuda:current_stream": lambda device=None: _Inert(),
    "torch.cuda:default_stream": lambda device=None: _Inert(),
    "torch.cuda:stream": lambda stream: contextlib.nullcontext(),
    "torch:Tensor.cuda": _stay,
    "torch:Tensor.record_stream": _nothing,
    "torch.nn:Module.cuda": _stay,
}
FEATURE.patches += [
    *(Patch(target, put(answer), "the CPU answers for CUDA") for target, answer in _ANSWERS.items()),
    *(Patch(f"torch:{name}", _factory_on_cpu, "the device cuda means the CPU") for name in _FACTORIES),
    Patch("torch:Tensor.to", _OnCpu, "the device cuda means the CPU"),
    Patch("megatron.core.models.common.embeddings.rotary_pos_embedding:torch", _only_cpu, "it names a CUDA device"),
]
