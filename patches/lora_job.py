"""``--mc2-lora-rank``: LoRA in a script that knows nothing of it. The hooks do nothing while the rank is unset."""

import functools
from collections.abc import Callable
from typing import Any

import wrapt
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mc2 import lora
from mc2.core import patch_state
from mc2.core.config import current_settings
from mc2.core.log import global_rank, logger
from mc2.lora import adapter_file, injection
from mc2.lora.model_tensors import FACTORS
from mc2.lora.options import Options, checked_options
from mc2.lora.ranks import failing_together, from_all, holds_every_layer

from . import checkpoints, linears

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
    unchecked: list[list[str]] = []  # the layers' names, for each chunk of a pipeline that is being built

    def adapt(build: Callable[..., None], model: Any, args: Any, kwargs: Any) -> None:
        build(*args, **kwargs)
        if (options := _options()) and not vars(model).get("mc2_adapted"):  # a base class's __init__ may have done it
            model.mc2_adapted = True
            candidates = injection.candidates_in(model)
            names = [linear.name for linear in candidates]
            if holds_every_layer(model):
                injection.check_targets(names, options.targets, alone=True)
            else:
                unchecked.append(names)
            injection.attach(model, injection.select(candidates, options.targets), options)
            guard.remove()
            if patch_state.first_time("lora_job save"):
                wrapt.register_post_import_hook(_follow_saves, "megatron.training.training")
            if global_rank() == 0 and len(unchecked) <= 1:
                logger.info("LoRA of rank %d on %s: the base is frozen.", options.rank, ", ".join(options.targets))

    def check_targets(build: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
        """By the time of the optimizer, every stage has built all its chunks."""
        if unchecked and (options := _options()):
            names, unchecked[:] = [name for chunk in unchecked for name in chunk], []
            injection.check_targets(names, options.targets, alone=False)
        build(*args, **kwargs)

    for module, name in _MODELS.items():
        wrapt.register_post_import_hook(functools.partial(_wrap_every_init, name, adapt), module)
    _wrap_once_imported("megatron.core.optimizer.optimizer", "MegatronOptimizer.__init__", check_targets)
    _wrap_once_imported("megatron.core.dist_checkpointing", "load", _load_base_or_resume)
    _wrap_once_imported("megatron.training.checkpointing", "check_checkpoint_args", _check_resumed_arguments)
    for module in ("megatron.training.training", "mindspeed_llm.training.training"):
        _wrap_once_imported(module, "train", _train)


def _options() -> Options | None:
    settings = current_settings()
    if settings.lora_rank is None:
        return None
    return checked_options(settings.lora_rank, settings.lora_alpha, settings.lora_dropout, settings.lora_targets)


def _wrap_once_imported(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    wrapt.register_post_import_hook(lambda imported: wrapt.wrap_function_wrapper(imported, name, wrapper), module)


def _wrap_every_init(name: str, wrapper: Callable[..., Any], module: Any) -> None:
    """Of the class and of its subclasses, present and future: MindSpeed-LLM's GPTModel skips its base's."""

    def wrap(cls: Any) -> None:
        if "__init__" in vars(cls):
            wrapt.wrap_function_wrapper(cls, "__init__", wrapper)
        for subclass in cls.__subclasses__():
            wrap(subclass)

    def init_subclass(cls: Any, /, **options: Any) -> None:
        super(model, cls).__init_subclass__(**options)
        wrap(cls)

    model: Any = getattr(module, name)
    wrap(model)
    model.__init_subclass__ = classmethod(init_subclass)


def _follow_saves(training: Any) -> None:
    """MindSpeed swaps this function wherever it finds the same object, and may never call the one that it replaced.

    So the hook goes on after the model is built, when MindSpeed has finished, and under every name at once.
    """
    save = training.save_checkpoint
    linears.rebind({"save_checkpoint": save}, {"save_checkpoint": wrapt.FunctionWrapper(save, _save_adapter_too)})


def _refuse_to_train_the_base(*_: Any) -> None:
    if current_settings().lora_rank is not None:
        raise RuntimeError(
            f"mc2: --mc2-lora-rank adapts megatron.core's {', '.join(_MODELS.values())}, and the script built none "
            "of them. Call mc2.lora.inject on its model in place of the flag."
        )


def _load_base_or_resume(load: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """A base checkpoint has no adapters, so do not ask it for them. Any other must have just the job's."""
    if not _options():
        return load(*args, **kwargs)
    wanted, folder = checkpoints.request(load, args, kwargs)
    if stored := {key for key in checkpoints.stored_keys(folder) if ".lora_" in key and "optimizer" not in key}:
        mine = [key for key in checkpoints.wanted_keys(wanted) if ".lora_" in key and "optimizer" not in key]
        if differing := stored ^ set().union(*from_all(mine)):
            raise RuntimeError(
                f"mc2: {folder} and this job adapt different layers: only one of them has {min(differing)}. "
                "Give the --mc2-lora-targets that it was trained with."
            )
    elif "optimizer" in wanted:
        raise RuntimeError(
            f"mc2: {folder} has no adapters, so a LoRA job cannot resume from it. "
            "To start from it, name it with --pretrained-checkpoint, or add --finetune."
        )
    else:
        for entries in (wanted, *(value for value in wanted.values() if isinstance(value, dict))):
            for key in [key for key in entries if str(key).endswith(FACTORS)]:
                del entries[key]
    state = load(*args, **kwargs)
    if stored and isinstance(state, dict):
        _require_same_alpha(state.get("args"), folder)
    return state


def _check_resumed_arguments(check: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """``--ckpt-format torch``, which MindSpeed-LLM uses, never reaches ``dist_checkpointing.load``."""
    _require_same_alpha(args[0], "the checkpoint")
    return check(*args, **kwargs)


def _require_same_alpha(stored_args: Any, source: str) -> None:
    if (options := _options()) and (alpha := getattr(stored_args, "mc2_trained_alpha", options.alpha)) != options.alpha:
        raise RuntimeError(f"mc2: {source} was trained with --mc2-lora-alpha {alpha}, not {options.alpha}. Give that.")


def _train(train: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """Refuse now what would fail at the first save, and save the final adapter even if no checkpoint follows."""
    from megatron.training import get_args

    if not (options := _options()):
        return train(*args, **kwargs)
    job, model, path = get_args(), args[1] if len(args) > 1 else kwargs["model"], current_settings().lora_save
    if getattr(job, "lora_target_modules", None):
        raise ValueError("mc2: --mc2-lora-rank and MindSpeed-LLM's --lora-target-modules both add LoRA. Drop one.")
    job.mc2_trained_alpha = options.alpha  # Megatron keeps its arguments in a checkpoint
    gap = injection.optimizer_gap([linear for linear, _ in injection.adapters_of(model)], alone=False)
    if gap and job.save and not job.no_save_optim:
        raise ValueError(f"mc2: {gap}, or add --no-save-optim and --no-load-optim.")
    with failing_together():
        if path is not None and global_rank() == 0:
            adapter_file.check_target(adapter_file.locate(path))
    result = train(*args, **kwargs)
    if path is not None:
        lora.save(model, path)
    return result


def _save_adapter_too(save_checkpoint: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    result = save_checkpoint(*args, **kwargs)
    if (settings := current_settings()).lora_rank is not None and settings.lora_save is not None:
        lora.save(args[1] if len(args) > 1 else kwargs["model"], settings.lora_save)
    return result
