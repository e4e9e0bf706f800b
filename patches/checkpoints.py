"""Comparing what a model asks of one of Megatron's distributed checkpoints with what it holds."""

import inspect
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import wrapt

from mc2.core import patch_state
from mc2.core.errors import Mc2ValueError
from mc2.layers.experts.expert_linears import AS_BEFORE

from . import older_jobs


def apply(stack: ExitStack) -> None:
    from megatron.core import dist_checkpointing

    explained = wrapt.FunctionWrapper(dist_checkpointing.load, _explain_another_precision)
    patch_state.replace(stack, dist_checkpointing, "load", explained)
    older_jobs.apply()


def request(load: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, str]:
    """The sharded state dict and the folder of a call to ``dist_checkpointing.load``."""
    wanted, folder, *_ = inspect.signature(load).bind(*args, **kwargs).arguments.values()
    return wanted, str(folder)


def wanted_keys(wanted: Any) -> list[str]:
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    return [entry.key for entry in nested_values(wanted) if hasattr(entry, "replica_id")]


def stored_keys(folder: str) -> list[str]:
    from megatron.core.dist_checkpointing import load_tensors_metadata

    return list(load_tensors_metadata(folder))


def other_layers(path: str, stored: set[str], wanted: set[str]) -> str:
    """The message for a checkpoint and a job whose adapters have other names."""
    lacks_experts = _of_experts(wanted) and not _of_experts(stored)
    return (
        f"{path} and this job adapt different layers: only one of them has {min(stored ^ wanted)}. "
        "Give the --mc2-lora-targets that it was trained with." + (f" {AS_BEFORE}." if lacks_experts else "")
    )


def _explain_another_precision(load: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """A quantized weight has a key of its own, so Megatron can only say that a key is missing."""
    from torch.distributed.checkpoint import CheckpointException

    wanted, folder = request(load, args, kwargs)
    needed = _precision(wanted_keys(wanted))
    try:
        return load(*args, **kwargs)
    except (CheckpointException, KeyError, RuntimeError) as error:
        if "weight" not in str(error):
            raise
        if (found := _precision(stored := stored_keys(folder))) == needed:
            if _precision(_of_experts(wanted_keys(wanted))) and not _precision(_of_experts(stored)):
                raise Mc2ValueError(f"the experts in {folder} are in full precision. {AS_BEFORE}.") from error
            raise
        mend = f"Call mc2.quantize(model, {found!r})" if found else "Load it first, and call mc2.quantize"
        raise Mc2ValueError(
            f"the weights in {folder} are {found or 'in full precision'}, and the model's are "
            f"{needed or 'in full precision'}. {mend} {'on a fresh model before loading' if found else 'afterwards'}."
        ) from error


def _of_experts(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if ".experts." in key]


def _precision(keys: Iterable[str]) -> str | None:
    return next((match[1] for key in keys if (match := re.search(r"weight\.(int8|fp8)_v\d+$", key))), None)
