"""Megatron on CPU: what it asks of CUDA is answered by the CPU, or does nothing. Nothing here imports Megatron."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import wrapt

from mc2.core import patch_state

_FACTORIES = ("tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "empty_like")
_PROPERTIES = SimpleNamespace(name="cpu", gcnArchName="cpu", major=8, minor=0, total_memory=0)


def apply() -> None:
    if not patch_state.first_time("cpu"):
        return
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    _patch_cuda_module()
    _patch_tensors()
    dist.init_process_group = _on_gloo(dist.init_process_group)
    dist.all_to_all_single = _with_listed_splits(dist.all_to_all_single)
    for name, hook in {
        "megatron.core.transformer.moe.moe_utils": _patch_moe,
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
        "manual_seed": torch.default_generator.manual_seed,
    }
    vars(torch.cuda.random).update(generator)
    # Each replacement is an object of its own, because Dynamo tells torch's functions apart by identity.
    vars(torch.cuda).update(
        generator,
        current_device=lambda: "cpu",
        device_count=lambda: 1,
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


def _set_rng_state(new_state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.set_rng_state(new_state)


def _is_cuda(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)

    return call


def _patch_tensors() -> None:
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    move = _on_cpu(torch.Tensor.to)

    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return move(self, *(("cpu", *args[1:]) if args and _is_cuda(args[0]) else args), **kwargs)

    def stay(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self

    for name, method in {"to": to, "cuda": stay, "record_stream": _nothing}.items():
        setattr(torch.Tensor, name, method)
    torch.nn.Module.cuda = stay  # type: ignore[method-assign]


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


def _patch_moe(module: ModuleType) -> None:
    vars(module).setdefault("te_general_gemm", None)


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
