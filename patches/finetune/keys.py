"""Comparing what a model asks of one of Megatron's distributed checkpoints with what it holds."""

import re
from collections.abc import Iterable
from typing import Any

from mc2.core.errors import Mc2RuntimeError
from mc2.layers.experts.expert_linears import AS_BEFORE
from mc2.lora.model_tensors import FACTORS
from mc2.lora.ranks import from_all


def match_adapters(wanted: Any, folder: str) -> bool:
    """Whether the checkpoint has adapters. If so they must be just the job's, and otherwise none is asked of it."""
    if stored := _of_adapters(_stored_keys(folder)):
        if stored != (everyones := set().union(*from_all(list(_of_adapters(wanted_keys(wanted)))))):
            raise Mc2RuntimeError(other_layers(folder, stored, everyones))
    elif "optimizer" in wanted:
        raise Mc2RuntimeError(
            f"{folder} has no adapters, so a LoRA job cannot resume from it. "
            "To start from it, name it with --pretrained-checkpoint, or add --finetune."
        )
    else:
        for entries in (wanted, *(value for value in wanted.values() if isinstance(value, dict))):
            for key in [key for key in entries if str(key).endswith(FACTORS)]:
                del entries[key]
    return bool(stored)


def another_precision(wanted: list[str], folder: str) -> str | None:
    """A quantized weight has a key of its own, so Megatron can only say that a key is missing."""
    stored = _stored_keys(folder)
    if (found := _precision(stored)) == (needed := _precision(wanted)):
        skipped_experts = _precision(_of_experts(wanted)) and not _precision(_of_experts(stored))
        return f"the experts in {folder} are in full precision. {AS_BEFORE}." if skipped_experts else None
    fix = f"Call mc2.quantize(model, {found!r})" if found else "Load it first, and call mc2.quantize"
    return (
        f"the weights in {folder} are {found or 'in full precision'}, and the model's are "
        f"{needed or 'in full precision'}. {fix} {'on a fresh model before loading' if found else 'afterwards'}."
    )


def wanted_keys(wanted: Any) -> list[str]:
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    return [entry.key for entry in nested_values(wanted) if hasattr(entry, "replica_id")]


def _stored_keys(folder: str) -> list[str]:
    from megatron.core.dist_checkpointing import load_tensors_metadata

    return list(load_tensors_metadata(folder))


def other_layers(path: str, stored: set[str], wanted: set[str]) -> str:
    """The message for a checkpoint and a job whose adapters have other names."""
    lacks_experts = _of_experts(wanted) and not _of_experts(stored)
    return (
        f"{path} and this job adapt different layers: only one of them has {min(stored ^ wanted)}. "
        "Give the --mc2-lora-targets that it was trained with." + (f" {AS_BEFORE}." if lacks_experts else "")
    )


def _of_adapters(keys: Iterable[str]) -> set[str]:
    return {key for key in keys if ".lora_" in key and "optimizer" not in key}


def _of_experts(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if ".experts." in key]


def _precision(keys: Iterable[str]) -> str | None:
    return next((match[1] for key in keys if (match := re.search(r"weight\.(int8|fp8)_v\d+$", key))), None)
