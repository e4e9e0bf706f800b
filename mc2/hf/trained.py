"""The contents of an adapter file, checked against a checkpoint and given Hugging Face's names."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from mc2.core.errors import Mc2ValueError
from mc2.hf.checkpoint import Checkpoint, Reader
from mc2.hf.names import EMBEDDING, OUTPUT, in_local_spec
from mc2.lora import base_check
from mc2.lora.base_check import Fingerprint, Fingerprints
from mc2.lora.options import Options


class Trained(NamedTuple):
    """By Hugging Face's names. Modules that Megatron joins share their ``A``."""

    options: Options
    factors: dict[str, tuple[Tensor, Tensor]]  # by module
    tensors: dict[str, Tensor]  # parameters that were trained whole
    samples: dict[str, Tensor]  # of the base, under the adapter file's own keys
    base: Fingerprints


def in_their_names(options: Options, stored: dict[str, Tensor], base: Fingerprints, checkpoint: Checkpoint) -> Trained:
    trained = Trained(options, {}, {}, {}, base)
    for key, tensor in stored.items():
        module, name = in_local_spec(key)
        mapping = checkpoint.table.get(module)
        is_other_head = module == OUTPUT and name == "weight" and len(tensor) == 1
        if is_other_head or not (mapping or module.startswith("decoder.layers.")):
            raise Mc2ValueError(
                f"{key} was trained, and is no part of a causal language model such as {checkpoint.name}, so an "
                "export has no place for it. mc2.lora.save and mc2.lora.load keep it. For an export without it, give "
                "a plain GPTModel: remove the head, and put back its own output layer."
            )
        if module == OUTPUT and checkpoint.architecture.is_tied:
            mapping = None  # a change to it would reach the embedding too
        if mapping is None or (name == "bias" and not mapping.has_bias):
            raise Mc2ValueError(f"the adapter has {key}, which {checkpoint.name} lacks. Name the base that it is for.")
        shapes = {
            "weight": mapping.shape(),
            "bias": mapping.shape("bias"),
            "lora_A": (options.rank, mapping.columns),
            "lora_B": (mapping.shape()[0], options.rank),
        }
        if module in (EMBEDDING, OUTPUT) and name in ("weight", "lora_B"):
            tensor = tensor[: mapping.shape()[0]]  # without the vocabulary's padding
        if name != "base_sample" and tensor.shape != shapes.get(name):
            raise Mc2ValueError(
                f"the adapter has {key} as {tuple(tensor.shape)}, and {checkpoint.name} needs {shapes.get(name)}. "
                "Name the base that it is for."
            )
        if name == "base_sample":
            trained.samples[key] = tensor
        elif name == "lora_B":
            trained.factors.update({x: (stored[f"{module}.lora_A"], b) for x, b in mapping.parted(tensor).items()})
        elif name != "lora_A":
            trained.tensors.update({f"{x}.{name}": part for x, part in mapping.parted(tensor).items()})
    return trained


def samples_of(checkpoint: Checkpoint, modules: list[str]) -> list[base_check.Sample]:
    """The samples that ``base_check.sample`` would take from the loaded model."""
    reader, samples = Reader(checkpoint), []
    for module in modules:
        mapping = checkpoint.table[module]
        first = next(iter(mapping.rows))
        rows, columns = (1, base_check.SIZE) if mapping.split == 0 else (base_check.SIZE, 1)
        corner = slice(0, min(rows, mapping.rows[first])), slice(0, min(columns, mapping.shape()[1]))
        values = reader.read(f"{first}.weight", *corner).float().flatten().clone()
        samples.append(base_check.Sample(module, mapping.split == 0, values))
    return samples


def check_base(stored: dict[str, Tensor], trained: Trained, checkpoint: Checkpoint, file: Path) -> None:
    modules = [key.removesuffix(".base_sample") for key in trained.samples]
    base_check.compare_samples(samples_of(checkpoint, modules), trained.options, stored, file)
    if key := differing(trained.base, checkpoint):
        raise Mc2ValueError(
            f"{file} was trained on other base weights: {key} differs from that of {checkpoint.name}. Name the base "
            "that it was trained on, with any earlier adapter merged in, or pass check_base=False."
        )


def differing(base: Fingerprints, checkpoint: Checkpoint) -> str | None:
    """The first tensor that is not the checkpoint's. Each is read once, however often an adapter is saved."""
    for key, fingerprint in base.items():
        if (key, fingerprint) not in checkpoint.verified and not _fits(key, fingerprint, checkpoint):
            return key
        checkpoint.verified.add((key, fingerprint))
    return None


def _fits(key: str, fingerprint: Fingerprint, checkpoint: Checkpoint) -> bool:
    module, name = in_local_spec(key)
    mapping = checkpoint.table.get(module)
    if mapping is None or name not in ("weight", "bias"):  # harmless outside the layers, as in a value head
        return not module.startswith("decoder.layers.")
    if fingerprint.words > mapping.shape()[0]:  # another tool padded the vocabulary, with values that nobody knows
        return True
    if name == "bias" and not mapping.has_bias:  # Megatron has one switch for all of a layer's biases
        return fingerprint.total == 0
    reader = Reader(checkpoint)  # a new one each time, so that the files do not stay in memory
    return fingerprint.fits([reader.read(f"{x}.{name}", slice(0, rows)) for x, rows in mapping.rows.items()])
