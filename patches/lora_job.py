"""``--mc2-lora-rank``: LoRA in a script that knows nothing of it. The hooks do nothing while the rank is unset."""

import inspect
from collections.abc import Callable
from typing import Any

import wrapt
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mc2 import lora
from mc2.core import patch_state
from mc2.core.config import current_settings
from mc2.core.log import global_rank, logger

_MODELS = {
    "megatron.core.models.gpt.gpt_model": "GPTModel",
    "megatron.core.models.bert.bert_model": "BertModel",
    "megatron.core.models.T5.t5_model": "T5Model",
}


def apply_if_asked() -> None:
    """Nothing here imports Megatron: each hook waits for its module."""
    if current_settings().lora_rank is None or not patch_state.first_time("lora_job"):
        return
    guard = register_optimizer_step_pre_hook(_refuse_to_train_the_base)

    def adapt(build: Callable[..., None], model: Any, args: Any, kwargs: Any) -> None:
        build(*args, **kwargs)
        if (settings := current_settings()).lora_rank is not None:
            lora.inject(model, settings.lora_rank, settings.lora_alpha, settings.lora_dropout, settings.lora_targets)
            guard.remove()
            if global_rank() == 0:
                trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
                logger.info(
                    "LoRA of rank %d: the base is frozen, and rank 0 trains %d values.", settings.lora_rank, trained
                )

    for module, name in _MODELS.items():
        _wrap_once_imported(module, f"{name}.__init__", adapt)
    _wrap_once_imported("megatron.core.dist_checkpointing", "load", _load_base_or_resume)
    _wrap_once_imported("megatron.training.training", "save_checkpoint", _save_adapter_too)


def _wrap_once_imported(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    wrapt.register_post_import_hook(lambda imported: wrapt.wrap_function_wrapper(imported, name, wrapper), module)


def _refuse_to_train_the_base(*_: Any) -> None:
    if current_settings().lora_rank is not None:
        raise RuntimeError(
            f"mc2: --mc2-lora-rank adapts megatron.core's {', '.join(_MODELS.values())}, and the script built none "
            "of them. Call mc2.lora.inject on its model in place of the flag."
        )


def _load_base_or_resume(load: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """A base checkpoint has no adapters, so do not ask it for them."""
    from megatron.core.dist_checkpointing import load_tensors_metadata

    wanted, folder, *_ = inspect.signature(load).bind(*args, **kwargs).arguments.values()
    if current_settings().lora_rank is not None and not any(
        ".lora_" in key for key in load_tensors_metadata(str(folder))
    ):
        if "optimizer" in wanted:
            raise RuntimeError(
                f"mc2: {folder} has no adapters, so a LoRA job cannot resume from it. "
                "To start from it, name it with --pretrained-checkpoint, or add --finetune."
            )
        for entries in (wanted, *(value for value in wanted.values() if isinstance(value, dict))):
            for key in [key for key in entries if str(key).endswith((".lora_A", ".lora_B"))]:
                del entries[key]
    return load(*args, **kwargs)


def _save_adapter_too(save_checkpoint: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    result = save_checkpoint(*args, **kwargs)
    if (settings := current_settings()).lora_rank is not None and settings.lora_save is not None:
        lora.save(args[1] if len(args) > 1 else kwargs["model"], settings.lora_save)
    return result
