"""The ``--mc2-lora-*`` flags: LoRA in a script that knows nothing of it."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mc2 import hf, lora
from mc2.core.arguments import flag_of
from mc2.core.config import current_settings
from mc2.core.errors import Mc2RuntimeError, Mc2ValueError, reason_of
from mc2.core.files import user_path
from mc2.core.log import global_rank, say_once, warn_once
from mc2.hf import from_peft, to_peft
from mc2.hf.checkpoint import Checkpoint
from mc2.hf.names import in_local_spec
from mc2.lora import adapter_file, injection
from mc2.lora.model_tensors import FACTORS, model_tensors
from mc2.lora.options import Options, checked_options
from mc2.lora.ranks import failing_together, from_all, holds_every_layer

from . import checkpoints, hf_job
from .wrapping import wrap_everywhere, wrap_once_imported


def options_from_adapter() -> dict[str, Any]:
    """``--mc2-lora-load`` gives the rank, the alpha and the targets. The dropout is the job's own."""
    settings = current_settings()
    if settings.lora_load is None:
        return {}
    stored, _ = _starting_adapter(settings.lora_load)
    taken: dict[str, Any] = {"lora_rank": stored.rank, "lora_alpha": stored.alpha, "lora_targets": stored.targets}
    rank, alpha, targets = (getattr(settings, name) or value for name, value in taken.items())
    asked = checked_options(rank, alpha, 0.0, targets)
    for name, mine, theirs in (
        ("lora_rank", asked.rank, stored.rank),
        ("lora_alpha", asked.alpha, stored.alpha),
        ("lora_targets", ",".join(sorted(asked.targets)), ",".join(sorted(stored.targets))),
    ):
        if mine != theirs:
            raise Mc2ValueError(
                f"{flag_of(name)} is {mine}, and the adapter in {settings.lora_load} has {theirs}. "
                "Drop the flag: --mc2-lora-load supplies it."
            )
    return taken


def check_arguments() -> None:
    """An adapter that was never trained must not replace one that was."""
    from megatron.training import get_args

    job = get_args()
    trains = not getattr(job, "skip_train", False) or getattr(job, "perform_rl_step", False)
    if current_settings().lora_save is not None and not (trains and job.train_iters != 0):
        raise Mc2ValueError(
            "--mc2-lora-save writes what a job trains, and this one has --skip-train or --train-iters 0. "
            "Drop --mc2-lora-save."
        )


def _is_pefts(path: Any) -> bool:
    return (user_path(path) / to_peft.CONFIG).exists()


def _starting_adapter(path: Any) -> tuple[Options, set[tuple[str, str]]]:
    """Its options, and the names of its tensors, whatever the layer spec."""
    try:
        return _read_once(user_path(path), hf_job.named_checkpoint())
    except (OSError, ValueError) as error:
        raise Mc2ValueError(f"--mc2-lora-load: {reason_of(error)}") from None


@functools.cache
def _read_once(path: Path, base: Checkpoint | None) -> tuple[Options, set[tuple[str, str]]]:
    if not _is_pefts(path):
        options, tensors = adapter_file.read(adapter_file.locate(path))
    elif base is None:
        raise Mc2ValueError(f"{path} is a peft adapter. Name the model that it is for with --mc2-hf-model.")
    else:
        options, tensors = from_peft.read(path, base)
    return options, set(map(in_local_spec, tensors))


def apply() -> Callable[[Any], None]:
    """Put the hooks in place, and return what adapts one chunk of a model."""
    guard = register_optimizer_step_pre_hook(_refuse_to_forget_the_adapter)
    loop_guard = register_optimizer_step_pre_hook(_refuse_to_save_nothing)
    unchecked: list[list[str]] = []  # the layers' names, for each chunk of a pipeline that is being built

    def adapt(model: Any) -> None:
        if not (options := _options()):
            return
        candidates = injection.candidates_in(model)
        names = [linear.name for linear in candidates]
        if holds_every_layer(model):
            injection.check_targets(names, options.targets, alone=True)
        else:
            unchecked.append(names)
        injection.attach(model, injection.select(candidates, options.targets), options)
        if path := current_settings().lora_load:  # whatever else was trained with it goes on training
            _, stored = _starting_adapter(path)
            for entry in model_tensors(model):
                if in_local_spec(entry.key) in stored and not entry.is_trained:
                    entry.tensor.requires_grad_()
        say_once(f"LoRA of rank {options.rank} on {', '.join(options.targets)}: the base is frozen.")

    def check_targets(build: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
        """By the time of the optimizer, every stage has built all its chunks."""
        if unchecked and (options := _options()):
            names, unchecked[:] = [name for chunk in unchecked for name in chunk], []
            injection.check_targets(names, options.targets, alone=False)
        build(*args, **kwargs)

    def set_up(set_up: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        guard.remove()
        model, *_ = built = set_up(*args, **kwargs)
        _start_from_adapter(model)
        return built

    def train(train: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        loop_guard.remove()
        return _train(train, args, kwargs)

    wrap_once_imported("megatron.core.optimizer.optimizer", "MegatronOptimizer.__init__", check_targets)
    wrap_once_imported("megatron.core.dist_checkpointing", "load", _load_base_or_resume)
    wrap_once_imported("megatron.training.checkpointing", "check_checkpoint_args", _check_resumed_arguments)
    wrapt.register_post_import_hook(
        lambda training: wrap_everywhere(training, "setup_model_and_optimizer", set_up), "megatron.training.training"
    )
    for module in ("megatron.training.training", "mindspeed_llm.training.training"):
        wrap_once_imported(module, "train", train)
    return adapt


def follow_saves(training: Any) -> None:
    wrap_everywhere(training, "save_checkpoint", _save_adapter_too)


def _options() -> Options | None:
    settings = current_settings()
    if settings.lora_rank is None:
        return None
    return checked_options(settings.lora_rank, settings.lora_alpha, settings.lora_dropout, settings.lora_targets)


def _start_from_adapter(model: Any) -> None:
    """Only now is the base in place, to be checked against the adapter."""
    from megatron.training import get_args

    if (path := current_settings().lora_load) is None or not (options := _options()):
        return
    if step := get_args().iteration:
        say_once(f"the job resumes from step {step}, so the adapters are the checkpoint's, not those in {path}.")
        return
    try:
        (hf.load_adapter if _is_pefts(path) else lora.load)(model, path)
    except ValueError as error:  # no flag stands for that argument
        raise Mc2ValueError(reason_of(error).replace(", or pass check_base=False", "")) from None
    for _, adapter in injection.adapters_of(model):
        adapter.options = options  # with the job's dropout
    say_once(f"the adapters start from {path}.")


def _refuse_to_forget_the_adapter(*_: Any) -> None:
    if current_settings().lora_load is not None:
        raise Mc2RuntimeError(
            "--mc2-lora-load acts in Megatron-LM's setup_model_and_optimizer, which has not run since the flag "
            "was read. Launch the script through `mc2 run`, or call mc2.lora.load in place of the flag."
        )


def _refuse_to_save_nothing(*_: Any) -> None:
    """For a step that is not made by Megatron-LM's ``train``."""
    if current_settings().lora_save is None:
        return
    problem = "the script has a training loop of its own, so --mc2-lora-save cannot tell when training ends"
    job = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    if not getattr(job, "save", None):
        raise Mc2RuntimeError(f"{problem}. Call mc2.lora.save in it, in place of the flag.")
    warn_once(f"{problem}. It writes the adapter only when the script calls Megatron-LM's save_checkpoint.")


def _load_base_or_resume(load: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """A base checkpoint has no adapters, so do not ask it for them. Any other must have just the job's."""
    if not _options():
        return load(*args, **kwargs)
    wanted, folder = checkpoints.request(load, args, kwargs)
    if stored := {key for key in checkpoints.stored_keys(folder) if ".lora_" in key and "optimizer" not in key}:
        mine = [key for key in checkpoints.wanted_keys(wanted) if ".lora_" in key and "optimizer" not in key]
        if stored != (everyones := set().union(*from_all(mine))):
            raise Mc2RuntimeError(f"{checkpoints.other_layers(folder, stored, everyones)}")
    elif "optimizer" in wanted:
        raise Mc2RuntimeError(
            f"{folder} has no adapters, so a LoRA job cannot resume from it. "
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
        raise Mc2RuntimeError(f"{source} was trained with --mc2-lora-alpha {alpha}, not {options.alpha}. Give that.")


def _train(train: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Refuse now what would fail at the first save, and save the final adapter even if no checkpoint follows."""
    from megatron.training import get_args

    if not (options := _options()):
        return train(*args, **kwargs)
    job, model, path = get_args(), args[1] if len(args) > 1 else kwargs["model"], current_settings().lora_save
    if getattr(job, "lora_target_modules", None):
        raise Mc2ValueError("--mc2-lora-rank and MindSpeed-LLM's --lora-target-modules both add LoRA. Drop one.")
    job.mc2_trained_alpha = options.alpha  # Megatron keeps its arguments in a checkpoint
    gap = injection.optimizer_gap([linear for linear, _ in injection.adapters_of(model)], alone=False)
    if gap and job.save and not job.no_save_optim:
        raise Mc2ValueError(f"{gap}, or add --no-save-optim and --no-load-optim.")
    with failing_together():
        if path is not None and global_rank() == 0:
            adapter_file.check_target(adapter_file.locate(path))
    try:
        result = train(*args, **kwargs)
    except SystemExit as stop:  # as on --exit-interval
        if path is not None and not stop.code:
            lora.save(model, path)
        raise
    if path is not None:
        lora.save(model, path)
    return result


def _save_adapter_too(save_checkpoint: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    result = save_checkpoint(*args, **kwargs)
    if (settings := current_settings()).lora_rank is not None and settings.lora_save is not None:
        lora.save(args[1] if len(args) > 1 else kwargs["model"], settings.lora_save)
    return result
