"""Adapters on disk: one safetensors file of whole factors, whatever the parallel layout (docs/lora.md)."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from mc2.core import collectives, devices
from mc2.core.files import replacing
from mc2.layers.model_layers import AnyModel, Linear, Model, group_of, shard_of, whole_of
from mc2.layers.quantized_layer import QuantizedLayer
from mc2.lora.adapter import split_dims, whole_shapes
from mc2.lora.injection import adapters_of, attach, select
from mc2.lora.options import Options, checked_options

VERSION = 1
_CONFIG_KEY = "mc2.lora"
_SAMPLE_SIZE = 64
# Above what rounding to 16 or 8 bits does to a weight, and far below the 1.4 between two unrelated weights.
_SAMPLE_TOLERANCE = 0.1


@torch.no_grad()
def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the adapters to a .safetensors file, or to adapter.safetensors in a folder. Call it on every rank."""
    adapters, file = adapters_of(model), _file(path)
    with _failing_together():
        if not adapters:
            raise ValueError("the model has no adapters to save. Call mc2.lora.inject first.")
    mine = {key: tensor for linear, _ in adapters for key, tensor in _whole_tensors(linear).items()}
    # Only a group's first rank holds the start of the weight, from which the sample is taken.
    leads = {linear.name for linear, _ in adapters if group_of(linear.layer).rank() == 0}
    tensors = _collect_on_rank_0({key: tensor for key, tensor in mine.items() if key.rpartition(".")[0] in leads})
    config = {"version": VERSION, **dataclasses.asdict(adapters[0][1].options)}
    with _failing_together():
        if dist.get_rank() == 0:
            with replacing(file) as draft:
                draft.write_bytes(safetensors.torch.save(tensors, {_CONFIG_KEY: json.dumps(config)}))


@torch.no_grad()
def load(model: AnyModel, path: str | os.PathLike[str], *, check_base: bool = True) -> AnyModel:
    """Read adapters into the model, adding them if it has none. Call it on every rank, once the base is loaded.

    After an error the model is unchanged. ``check_base=False`` accepts other base weights of the same shapes.
    """
    file, present = _file(path), [linear for linear, _ in adapters_of(model)]
    with _failing_together():
        options, tensors = _read(file)
        linears = present or select(model, options.targets)
        for linear in linears:
            _check_layer(linear, options, tensors, file, check_base)
    names = collectives.share([linear.name for linear in linears], None, devices.transfer_device())
    if extra := {key.rpartition(".")[0] for key in tensors}.difference(*names):
        raise ValueError(
            f"mc2: {file} also adapts {min(extra)}, which this model lacks or has no adapter on. "
            "Load it into the base model that it was trained on, with no other adapters."
        )

    if not present:
        attach(model, linears, options)
    for linear, adapter in adapters_of(model):
        adapter.options = options
        for name, dim in split_dims(linear.is_column).items():
            getattr(linear.layer, name).copy_(shard_of(tensors[f"{linear.name}.{name}"], dim, linear))
    return model


def _file(path: str | os.PathLike[str]) -> Path:
    path = Path(path)
    return path if path.suffix == ".safetensors" or path.is_file() else path / "adapter.safetensors"


@contextmanager
def _failing_together() -> Iterator[None]:
    """A failure on one rank is raised on all, so that none is left waiting."""
    problem = None
    try:
        yield
    except (OSError, ValueError) as error:
        problem = str(error).removeprefix("mc2: ")
    if problems := list(filter(None, collectives.share(problem, None, devices.transfer_device()))):
        raise ValueError(f"mc2: {problems[0]}")


def _whole_tensors(linear: Linear) -> dict[str, Tensor]:
    group, tensors = group_of(linear.layer), {"base_sample": _base_sample(linear)}
    for name, dim in split_dims(linear.is_column).items():
        tensors[name] = factor = getattr(linear.layer, name).detach().contiguous()
        if dim is not None:
            shards = factor.new_empty(group.size() * len(factor), factor.shape[1])
            collectives.all_gather(shards, factor, group)
            tensors[name] = whole_of(shards.chunk(group.size()), dim, linear)
    return {f"{linear.name}.{name}": tensor.cpu().clone() for name, tensor in tensors.items()}


def _base_sample(linear: Linear) -> Tensor:
    """The start of the weight's first row or column, whichever is never split."""
    layer = linear.layer
    weight = layer.quantized_weight.to(torch.float32) if isinstance(layer, QuantizedLayer) else layer.weight
    return (weight[0] if linear.is_column else weight[:, 0])[:_SAMPLE_SIZE].float().cpu()


def _collect_on_rank_0(mine: dict[str, Tensor]) -> dict[str, Tensor]:
    """Pipeline stages and expert ranks each hold some layers. The first rank that holds a tensor sends it."""
    device, me = devices.transfer_device(), dist.get_rank()
    collected: dict[str, Tensor] = {}
    covered: set[str] = set()
    for rank, keys in enumerate(collectives.share(list(mine), None, device)):
        fresh = set(keys) - covered
        covered |= fresh
        if fresh:
            payload = safetensors.torch.save({key: mine[key] for key in fresh}) if rank == me else b""
            payload = collectives.broadcast_bytes(payload, rank, device)
            collected |= safetensors.torch.load(payload) if me == 0 else {}
    return collected


def _read(file: Path) -> tuple[Options, dict[str, Tensor]]:
    if not file.is_file():
        raise ValueError(f"there is no adapter at {file}. Give the path that was given to mc2.lora.save.")
    try:
        with safetensors.safe_open(file, "pt") as opened:
            config = json.loads((opened.metadata() or {})[_CONFIG_KEY])
            tensors = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
        if config["version"] == VERSION:
            return checked_options(*(config[field.name] for field in dataclasses.fields(Options))), tensors
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{file} is cut off, damaged, or not from mc2.lora.save ({type(error).__name__}: {error}). "
            "Copy or save it again."
        ) from error
    raise ValueError(f"{file} has format version {config['version']!r}, and this mc2 reads {VERSION}. Upgrade mc2.")


def _check_layer(linear: Linear, options: Options, tensors: dict[str, Tensor], file: Path, check_base: bool) -> None:
    mend = "Load it into the base model that it was trained on"
    if (rank := len(getattr(linear.layer, "lora_A", range(options.rank)))) != options.rank:
        raise ValueError(f"{file} has rank {options.rank}, and the model's adapters have rank {rank}. {mend}, bare.")
    sample = _base_sample(linear)
    for name, shape in {**whole_shapes(linear, options.rank), "base_sample": tuple(sample.shape)}.items():
        stored = tensors.get(f"{linear.name}.{name}")
        if stored is None:
            raise ValueError(f"{file} has no {name} for the model's {linear.name}. {mend}.")
        if stored.shape != shape:
            raise ValueError(
                f"{file} has {linear.name}.{name} as {tuple(stored.shape)}; the model needs {shape}. {mend}."
            )
    stored = tensors[f"{linear.name}.base_sample"]
    if (
        check_base
        and group_of(linear.layer).rank() == 0
        and (sample - stored).norm() > _SAMPLE_TOLERANCE * stored.norm()
    ):
        raise ValueError(
            f"{file} was trained on other base weights: {linear.name}.weight differs. {mend}, after that model's "
            "checkpoint is loaded, or pass check_base=False."
        )
