"""Megatron-LM's checkpoints, when the base is quantized or is left out of them (docs/lora.md has the format)."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from mc2.core import patch_state
from mc2.core.config import current_settings
from mc2.core.errors import Mc2ValueError
from mc2.core.log import say_once
from mc2.layers.quantization import in_full_precision
from mc2.lora import base_check
from mc2.lora.model_tensors import FACTORS, model_tensors
from mc2.lora.ranks import failing_together, from_all

from .checkpoints import other_layers
from .wrapping import wrap_everywhere, wrapped

VERSION = 1
_RECORD = "mc2"
# Megatron forgives missing weights. With this in their place it fails, and does not train on a random base.
_NO_MODEL = "This checkpoint holds only what a LoRA job trained. Load it with that job's --mc2-* flags."


@dataclasses.dataclass(frozen=True)
class Record:
    """What a checkpoint says about itself. One without a record has these defaults."""

    version: int = VERSION
    precision: str | None = None
    base: str | None = None  # the flag that gave the base, if the checkpoint does not hold it
    vocabulary: int = 0
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)
    also_trained: list[str] = dataclasses.field(default_factory=list)


class _BaseComesFirst(Exception):
    """Its arguments are the path and the record of a checkpoint that can only be read on top of the base."""


def check_arguments() -> None:
    """Refuse now what would fail at the first save, or at the resumption."""
    from megatron.training import checkpointing, get_args

    job, settings = get_args(), current_settings()
    if _has_record() and job.ckpt_format not in ("torch", "torch_dist"):
        raise Mc2ValueError(
            f"--mc2-quantize and --mc2-lora-checkpoints need --ckpt-format torch or torch_dist, not {job.ckpt_format}."
        )
    if settings.lora_checkpoints != "adapters":
        return
    problem, base = "--mc2-lora-checkpoints adapters leaves the base out", job.pretrained_checkpoint
    if _base_flag() is None:
        raise Mc2ValueError(
            f"{problem}, so every run must be told where it is. "
            "Name it with --mc2-hf-model or --pretrained-checkpoint, and keep --load for resuming."
        )
    if base and not checkpointing.checkpoint_exists(base):
        raise Mc2ValueError(f"{problem}, and there is no checkpoint in {base}. Give the base's folder.")
    if _is_base_folder(job.save):
        raise Mc2ValueError(f"{problem}, and its checkpoints would hide the one in {base}. Give --save another folder.")


def apply(training: Any) -> None:
    wrap_everywhere(training, "save_checkpoint", _save)
    wrap_everywhere(training, "load_checkpoint", _load)
    if hasattr(training, "get_train_state"):  # newer releases no longer keep the step among the arguments
        vars(training.get_args()).setdefault("iteration", 0)
        wrap_everywhere(training, "load_checkpoint", _note_step)


def _note_step(load: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    from megatron.training import get_args

    get_args().iteration, *_ = result = load(*args, **kwargs)
    return result


def _has_record() -> bool:
    return current_settings().quantize is not None or current_settings().lora_checkpoints == "adapters"


def _base_flag() -> str | None:
    from megatron.training import get_args

    if folder := get_args().pretrained_checkpoint:
        return f"--pretrained-checkpoint {folder}"
    return f"--mc2-hf-model {name}" if (name := current_settings().hf_model) else None


def _is_base_folder(folder: str | None) -> bool:
    from megatron.training import get_args

    base = get_args().pretrained_checkpoint
    return bool(base and folder and os.path.realpath(base) == os.path.realpath(folder))


def _save(save: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if not _has_record():
        return save(*args, **kwargs)
    from megatron.training import checkpointing, get_tokenizer

    model, record = args[1] if len(args) > 1 else kwargs["model"], Record(precision=current_settings().quantize)
    if current_settings().lora_checkpoints == "adapters":  # here, since not every rank makes a state dict
        vocabulary = get_tokenizer().vocab_size
        trained = [entry.key for entry in model_tensors(model) if entry.is_trained and not entry.key.endswith(FACTORS)]
        checksums, everyones = base_check.checksums(model, vocabulary), sorted(set().union(*from_all(trained)))
        record = Record(VERSION, record.precision, _base_flag(), vocabulary, checksums, everyones)

    def generate(generate: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        state = generate(*args, **kwargs)
        if record.base:
            _leave_base_out(state, model)
        return state | {_RECORD: json.dumps(vars(record))}

    with wrapped(checkpointing, "generate_state_dict", generate):
        return save(*args, **kwargs)


def _load(load: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    from megatron.training import checkpointing, get_args

    job, model = get_args(), args[0] if args else kwargs["ddp_model"]
    was_filled = current_settings().hf_model is not None and not job.pretrained_checkpoint
    try:
        return _load_one(load, model, args, kwargs, has_base=was_filled)
    except _BaseComesFirst as first:
        missing = f"{first.args[0]} holds no base weights. It was trained on {first.args[1].base}"
    if not checkpointing.checkpoint_exists(job.pretrained_checkpoint):
        found = (
            f"there is no checkpoint in {job.pretrained_checkpoint}" if job.pretrained_checkpoint else "none is named"
        )
        raise Mc2ValueError(f"{missing}, and {found}. Give that base.")
    with ExitStack() as stack:
        # Newer releases copy the arguments into a config, and read that.
        options = checkpointing.get_run_config().checkpoint if hasattr(checkpointing, "get_run_config") else job
        for name, value in {"load": job.pretrained_checkpoint, "finetune": True, "ckpt_step": None}.items():
            patch_state.replace(stack, options, name, value)
        try:
            _load_one(load, model, (model, None, None), {}, has_base=False)
        except _BaseComesFirst:
            raise Mc2ValueError(f"{missing}. Give that base, and name the adapters' checkpoint with --load.") from None
    return _load_one(load, model, args, kwargs, has_base=True)


def _load_one(load: Callable[..., Any], model: Any, args: Any, kwargs: Any, has_base: bool) -> Any:
    """Megatron finds and reads the checkpoint. The model is fitted to it before any weight is asked for or copied."""
    from megatron.training import checkpointing, get_tokenizer

    stack, record = ExitStack(), None
    replaced: dict[str, dict[str, int]] = {}  # by a whole checkpoint's path, the checksums of the base that was named

    def read(read: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        nonlocal record
        state, path, *_ = found = read(*args, **kwargs)
        if state is None:
            return found
        if record is None:
            record = _record_in(state, path)
            _check_flags(record, path)
            # Later checkpoints will rely on the named base, so the one in a whole checkpoint must equal it.
            relies = current_settings().lora_checkpoints == "adapters" and not _is_base_folder(args[0])
            if (record.base or relies) and not has_base:
                raise _BaseComesFirst(path, record)
            if record.base:
                _check_base(model, record, path)
                stack.enter_context(wrapped(checkpointing, "generate_state_dict", generate))
            elif relies:
                replaced[path] = base_check.checksums(model, get_tokenizer().vocab_size)
            if current_settings().quantize and record.precision is None:
                stack.enter_context(in_full_precision(model))
        if current_settings().lora_rank is not None and not kwargs.get("rank0"):
            _check_adapted_layers(state, model, record, path)
            if record.base:
                _put_base_back(state, model)
        return found

    def generate(generate: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        _leave_base_out(state := generate(*args, **kwargs), model)
        return state

    with stack, wrapped(checkpointing, "_load_base_checkpoint", read):
        result = load(*args, **kwargs)
    for path, checksums in replaced.items():
        if key := _first_differing(model, checksums, get_tokenizer().vocab_size):
            raise Mc2ValueError(
                f"{path} holds other base weights than those of {_base_flag()}: {key} differs, and later "
                "checkpoints would lose it. Name its base with --pretrained-checkpoint, or drop --mc2-lora-checkpoints."
            )
    return result


def _record_in(state: dict[str, Any], path: str) -> Record:
    fields = json.loads(state[_RECORD]) if _RECORD in state else {}
    if (version := fields.get("version", VERSION)) != VERSION:
        raise Mc2ValueError(f"{path} has format version {version}, and this mc2 reads {VERSION}. Upgrade mc2.")
    return Record(**fields)


def _check_flags(record: Record, path: str) -> None:
    if record.base and current_settings().lora_rank is None:
        raise Mc2ValueError(f"{path} holds only adapters. Give the --mc2-lora-* flags that it was trained with.")
    # Only a whole base in full precision can be quantized as it is loaded.
    if record.precision != current_settings().quantize and (record.precision or record.base):
        flag = f"--mc2-quantize {record.precision}"
        raise Mc2ValueError(
            f"{path} was trained on a base in {record.precision or 'full precision'}, and this job's is in "
            f"{current_settings().quantize or 'full precision'}. "
            f"{f'Give {flag}' if record.precision else 'Drop --mc2-quantize'}, or start anew with --mc2-lora-load."
        )


def _check_base(model: Any, record: Record, path: str) -> None:
    for entry in model_tensors(model):
        if entry.key in record.also_trained:  # it is loaded and saved again, even if this job freezes it
            entry.tensor.mc2_from_adapter_file = True
    known = [entry.key for entry in model_tensors(model) if entry.key in record.also_trained]
    if lost := set(record.also_trained).difference(*from_all(known)):
        raise Mc2ValueError(f"{path} holds a trained {min(lost)}, which this model lacks. Use the same layer spec.")
    if key := _first_differing(model, record.checksums, record.vocabulary):
        raise Mc2ValueError(
            f"{path} was trained on other base weights than those of {_base_flag()}: {key} differs. "
            f"Give the base that it had, in the same dtype. That job had {record.base}."
        )
    say_once(f"{path} holds no base, and {_base_flag()} is the one that it was trained on.")


def _first_differing(model: Any, checksums: dict[str, int], vocabulary: int) -> str | None:
    mine = base_check.checksums(model, vocabulary)
    # Another layer spec has other names for the norms.
    return next((key for key, checksum in checksums.items() if mine.get(key, checksum) != checksum), None)


def _chunks(model: Any) -> Iterator[tuple[str, Any, set[str]]]:
    """Each chunk's key in a checkpoint, the chunk without its wrappers, and the names of its frozen tensors."""
    from megatron.training import checkpointing

    for index, chunk in enumerate(checkpointing.unwrap_model(model)):  # releases define it in different modules
        frozen = {id(entry.tensor) for entry in model_tensors(chunk) if not entry.is_trained}
        tensors = (*chunk.named_parameters(remove_duplicate=False), *chunk.named_buffers(remove_duplicate=False))
        yield f"model{index}" if len(model) > 1 else "model", chunk, {name for name, x in tensors if id(x) in frozen}


def _leave_base_out(state: dict[str, Any], model: Any) -> None:
    for key, _, frozen in _chunks(model):
        state[f"{_RECORD}_{key}"] = {name: entry for name, entry in state[key].items() if name not in frozen}
        state[key] = _NO_MODEL


def _check_adapted_layers(state: dict[str, Any], model: Any, record: Record, path: str) -> None:
    """With ``--ckpt-format torch``, Megatron may pass over the adapters that only one side has."""
    with failing_together():
        for key, chunk, _ in _chunks(model):
            stored = state.get(f"{_RECORD}_{key}" if record.base else key, ())
            theirs, mine = (
                {name for name in names if name.endswith(FACTORS)} for names in (stored, chunk.state_dict())
            )
            if (theirs or record.base) and theirs != mine:
                raise Mc2ValueError(other_layers(path, theirs, mine))


def _put_base_back(state: dict[str, Any], model: Any) -> None:
    for key, chunk, _ in _chunks(model):
        state[key] = chunk.state_dict() | state.pop(f"{_RECORD}_{key}", {})
