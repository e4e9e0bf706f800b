"""Reading a peft adapter as the contents of an mc2 adapter file, with one rank and one alpha for all layers."""

import base64
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from mc2.core.errors import Mc2ValueError
from mc2.hf.checkpoint import Checkpoint, Reader, cannot_use, read_json
from mc2.hf.folders import NOTES
from mc2.hf.names import EMBEDDING, WeightMapping, renamed, stack_of
from mc2.hf.to_peft import CONFIG, NOTES_VERSION, PREFIX, WEIGHTS
from mc2.hf.trained import samples_of
from mc2.lora import adapter_file
from mc2.lora.base_check import Fingerprints, fingerprints_from_json
from mc2.lora.options import Options, checked_options

_UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These chose what was saved whole, and peft loads each such tensor.
    *("modules_to_save", "bias", "ensure_weight_tying"),
    # These do not change what the model computes.
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "fan_in_fan_out"),
}
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("target_modules", "exclude_modules", "layers_pattern"), str | list),
    **dict.fromkeys(("target_parameters", "modules_to_save"), list),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), dict),
    "layers_to_transform": int | list,
}
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class _Factors(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float


class _Notes(NamedTuple):
    """What mc2 adds to the metadata of a peft adapter. An adapter from another tool has none."""

    dropout: float
    samples: dict[str, Tensor]
    base: Any  # the fingerprints, as JSON


def read(folder: Path, checkpoint: Checkpoint) -> tuple[Options, dict[str, Tensor]]:
    with cannot_use(f"the adapter {folder}"):
        config = _config(folder)
        stored, notes = _tensors(folder), _notes(folder)
        factors = _take_factors(stored, config, checkpoint)
        _check_targets(set(factors), config, checkpoint)
        scale = _scale(config, config["r"], config["lora_alpha"])
        pairs = {name: pair for name, mapping in checkpoint.table.items() if (pair := _joined(mapping, factors, scale))}
        tensors = _take_whole(stored, checkpoint)
        if stored:
            raise Mc2ValueError(f"it has {min(stored)}, and {checkpoint.name} has no place for that.")
        if not pairs:
            raise Mc2ValueError("it adapts no layer.")
        rank = max(len(a) for a, _ in pairs.values())
        is_plain = rank == config["r"] and not config.get("use_rslora")
        alpha, dropout = config["lora_alpha"] if is_plain else scale * rank, config.get("lora_dropout") or 0.0
        if not dropout and any(".experts." in name for name in pairs):  # peft's config cannot hold it there
            dropout = notes.dropout
        options = checked_options(rank, alpha, dropout, _targets(list(pairs), checkpoint))
    if unsampled := [name for name in pairs if f"{name}.base_sample" not in notes.samples]:
        notes.samples.update({f"{x.name}.base_sample": x.values for x in samples_of(checkpoint, unsampled)})
    for name, (a, b) in pairs.items():
        # Zeros in both factors get no gradient, so a layer of a lower rank keeps that rank in training.
        tensors[f"{name}.lora_A"] = F.pad(a, (0, 0, 0, rank - len(a)))
        tensors[f"{name}.lora_B"] = F.pad(b, (0, rank - len(a)))
        tensors[f"{name}.base_sample"] = notes.samples[f"{name}.base_sample"]
    _check_it_is_alone(folder, tensors)
    return options, tensors


def base_of(folder: Path) -> tuple[bool, Fingerprints]:
    """Whether a folder that ``read`` accepts has samples of its base, and its fingerprints. Only mc2 writes those."""
    notes = _notes(folder)
    return bool(notes.samples), fingerprints_from_json(notes.base)


def unchecked(folder: Path, checkpoint: Checkpoint) -> str:
    """The warning for an adapter that has no samples of its base."""
    config = read_json(folder / CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    return (
        f"{folder} has no record of its base's weights, so nothing but the shapes could be checked. Its config names "
        f"{name or 'no base'}{f' at revision {revision}' if revision else ''}. Make sure that {checkpoint.name} is "
        "that model, and does not have this adapter merged in already."
    )


def _notes(folder: Path) -> _Notes:
    try:
        notes = json.loads(adapter_file.metadata_of(folder / WEIGHTS).get(NOTES, "{}"))
        if notes.get("version") != NOTES_VERSION:
            return _Notes(0.0, {}, {})
        samples = safetensors.torch.load(base64.b64decode(notes["base_samples"]))
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise Mc2ValueError(f"the metadata of {WEIGHTS} is damaged ({error!r}). Copy or save it again.") from error
    return _Notes(notes.get("dropout", 0.0), samples, notes.get("base", {}))


def _check_it_is_alone(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Nothing tells which of two adapters is the later, since copying a folder changes the dates."""
    if not (file := folder / adapter_file.NAME).exists():
        return
    other = adapter_file.read(file)[1]
    # The file also has the vocabulary's padding, and may have tensors that training left as the base has them.
    if not all(
        key in other and torch.equal(x, other[key][: len(x)].float()) for key, x in tensors.items() if "lora_" in key
    ):
        raise Mc2ValueError(
            f"{folder} holds two different adapters: peft's, and {file.name} from mc2.lora.save. "
            f"To use that file, name it. To use peft's, move the file away."
        )


def _config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise Mc2ValueError(f"it has no {CONFIG}. For a file from mc2.lora.save, use mc2.lora.load.")
    config: dict[str, Any] = {"r": 8, "lora_alpha": 8} | read_json(folder / CONFIG)
    if config.get("peft_type") != "LORA":
        raise Mc2ValueError(f"its peft_type is {config.get('peft_type')!r}, and mc2 has only LORA.")
    checked_options(config["r"], config["lora_alpha"], 0.0, None)
    for name, kinds in _TYPES.items():
        value, least = config.get(name), 1 if name == "rank_pattern" else -math.inf
        numbers = value.values() if isinstance(value, dict) else ()
        if not (isinstance(value, kinds | None) and all(isinstance(x, int | float) and x >= least for x in numbers)):
            raise Mc2ValueError(f"its {name} is {value!r}, which peft does not take either.")
    # Each variant of LoRA is off by default, so this also refuses those that peft has yet to add.
    if key := min((key for key, value in config.items() if value and key not in _UNDERSTOOD), default=None):
        raise Mc2ValueError(
            f"it has {key} = {config[key]!r}, and mc2 has only plain LoRA. Merge it with peft's merge_and_unload, "
            "and load the result with mc2.hf.load."
        )
    if (start := config.get("init_lora_weights", True)) not in _KEEPS_THE_BASE:
        raise Mc2ValueError(
            f"it has init_lora_weights = {start!r}, which can change the base weights. Save it from peft as a plain "
            "LoRA, with path_initial_model_for_weight_conversion."
        )
    return config


def _tensors(folder: Path) -> dict[str, Tensor]:
    if not (folder / WEIGHTS).is_file():
        raise Mc2ValueError(
            f"it has no {WEIGHTS}. mc2 never unpickles a .bin file: load it in peft, and save it again."
        )
    try:
        tensors = safetensors.torch.load_file(folder / WEIGHTS)
    except safetensors.SafetensorError as error:
        raise Mc2ValueError(f"{WEIGHTS} is cut off or damaged ({error}). Copy or save it again.") from error
    tensors = {renamed(key.removeprefix(PREFIX)): tensor for key, tensor in tensors.items()}
    if key := adapter_file.first_not_finite(tensors):
        raise Mc2ValueError(f"it has NaN or infinity in {key}. Use an adapter from before training diverged.")
    return tensors


def _scale(config: dict[str, Any], rank: int, alpha: float) -> float:
    return alpha / (rank**0.5 if config.get("use_rslora") else rank)


def _rank_and_scale(config: dict[str, Any], name: str) -> tuple[int, float]:
    def chosen(patterns: dict[str, Any] | None, default: Any) -> Any:
        return next((x for key, x in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name)), default)

    rank = chosen(config.get("rank_pattern"), config["r"])
    return rank, _scale(config, rank, chosen(config.get("alpha_pattern"), config["lora_alpha"]))


def _linears(checkpoint: Checkpoint) -> Iterator[tuple[str, WeightMapping]]:
    """Each Hugging Face module that mc2 can adapt, with its mapping."""
    for mapping in checkpoint.table.values():
        if mapping.split is not None and "model.embed_tokens" not in mapping.rows:
            yield from ((module, mapping) for module in mapping.rows)


def _take_factors(stored: dict[str, Tensor], config: dict[str, Any], checkpoint: Checkpoint) -> dict[str, _Factors]:
    """Each linear's factors, by the table's name for it. They are removed from ``stored``."""
    factors, used, experts = {}, set(), checkpoint.architecture.config["num_moe_experts"]
    for module, mapping in _linears(checkpoint):
        if stack := stack_of(mapping, module):
            # peft wraps the experts once for each stack, so only the shapes tell whose factors are whose.
            outer, shape = stack.name.rpartition(".")[0], mapping.shape()
            owners = [x for x in (outer, f"{outer}.base_layer") if _weight_shape(stored, x) in (shape, shape[::-1])]
            for owner in owners[:1]:
                rank, scale = _rank_and_scale(config, stack.name)
                found = _weight_shape(stored, owner) or shape
                a, b = _pair(stored, owner, rank * experts, found, checkpoint.name)
                a, b = a.chunk(experts)[stack.expert], b[:, stack.expert :: experts]
                if found != shape or (shape[0] == shape[1] and _transposes_stacks(config)):
                    a, b = b.T, a.T
                factors[module] = _Factors(a, b[stack.first_row :][: mapping.rows[module]], scale)
                used.add(owner)
        if any(f"{renamed(module)}.lora_{letter}.weight" in stored for letter in "AB"):
            rank, scale = _rank_and_scale(config, module)
            pair = _pair(stored, renamed(module), rank, mapping.shape(module=module), checkpoint.name)
            factors[module] = _Factors(*pair, scale)
            used.add(renamed(module))
    for owner in used:
        del stored[f"{owner}.lora_A.weight"], stored[f"{owner}.lora_B.weight"]
    if key := min((key for key in stored if ".lora_" in key), default=None):
        if re.search(r"(embed_tokens|lm_head|\.gate)\.(base_layer\.)?lora_", key):
            why = "mc2 has no adapter for an embedding, a tied output layer or a router. Merge it in peft."
        elif not key.startswith("model."):
            why = f"It is not for a causal language model: its task_type is {config.get('task_type')!r}."
        else:
            why = "Name the base that it is for."
        raise Mc2ValueError(f"it has {key}, which fits no linear of {checkpoint.name} that mc2 can adapt. {why}")
    return factors


def _transposes_stacks(config: dict[str, Any]) -> bool:
    """Before 0.19.1, peft took an expert's rows for its inputs. Before 0.18, it did not store its version."""
    return [int(x) for x in re.findall(r"\d+", str(config.get("peft_version")))[:3]] < [0, 19, 1]


def _check_targets(adapted: set[str], config: dict[str, Any], checkpoint: Checkpoint) -> None:
    """peft follows the config: it drops the factors of other modules, and initializes any that are missing."""
    for module, mapping in _linears(checkpoint):
        stack = stack_of(mapping, module)
        is_stack_targeted = stack and _named(config.get("target_parameters"), stack.name)
        is_targeted = is_stack_targeted or _is_targeted(module, config)
        if module in adapted and not is_targeted:
            raise Mc2ValueError(f"it has factors for {module}, which its {CONFIG} does not target. Correct that.")
        if module not in adapted and is_targeted and not stack and config.get("init_lora_weights") is False:
            raise Mc2ValueError(f"it has no factors for {module}, where peft would draw random ones. Exclude it.")


def _is_targeted(module: str, config: dict[str, Any]) -> bool:
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if targets is None and not config.get("target_parameters"):
        targets = ["q_proj", "v_proj"]  # peft's default in each of our families
    if _named(config.get("exclude_modules"), module):
        return False
    if targets == "all-linear":
        return module != "lm_head"
    if _named(config.get("target_parameters"), f"{module}.weight"):
        return True
    if isinstance(targets, list) and module not in targets and layers not in (None, []):
        kinds = config.get("layers_pattern") or r"\w+"
        found = re.search(rf"(?:^|\.)(?:{kinds if isinstance(kinds, str) else '|'.join(kinds)})\.(\d+)\.", module)
        if not found or int(found[found.re.groups]) not in (layers if isinstance(layers, list) else [layers]):
            return False
    return _named(targets, module)


def _named(names: str | list[str] | None, module: str) -> bool:
    """As in peft, a string is a regular expression, and a list holds the ends of names."""
    if isinstance(names, str):
        return any(re.fullmatch(names, x) for x in (module, renamed(module)))
    return any(f".{x}".endswith(f".{name}") for name in names or () for x in (module, renamed(module)))


def _weight_shape(stored: dict[str, Tensor], owner: str) -> tuple[int, ...] | None:
    a, b = (stored.get(f"{owner}.lora_{letter}.weight") for letter in "AB")
    return None if a is None or b is None else (*b.shape[:1], *a.shape[1:])


def _pair(stored: dict[str, Tensor], owner: str, rank: int, shape: tuple[int, ...], base: str) -> tuple[Tensor, Tensor]:
    shapes = {f"{owner}.lora_A.weight": (rank, shape[1]), f"{owner}.lora_B.weight": (shape[0], rank)}
    for key, wanted in shapes.items():
        if key not in stored or stored[key].shape != wanted:
            found = f"has {key} as {tuple(stored[key].shape)}" if key in stored else f"lacks {key}"
            raise Mc2ValueError(f"it {found}, and its rank and {base} call for {wanted}.")
    a, b = (stored[key] for key in shapes)
    return a, b


def _joined(mapping: WeightMapping, factors: dict[str, _Factors], scale: float) -> tuple[Tensor, Tensor] | None:
    """The distinct ``A`` factors one below the other, and each ``B`` in the columns of its own."""
    found = {module: factors[module] for module in mapping.rows if module in factors}
    if not any(x.a.any() or x.b.any() for x in found.values()):
        return None
    distinct: list[Tensor] = []
    for x in found.values():
        distinct += [] if any(torch.equal(x.a, a) for a in distinct) else [x.a]
    blocks = []
    for module, rows in mapping.rows.items():
        blocks.append(block := torch.zeros(rows, sum(map(len, distinct))))
        for a, columns in zip(distinct, block.split([len(a) for a in distinct], 1), strict=True):
            if module in found and torch.equal(found[module].a, a):
                columns.copy_(found[module].b.float() * (found[module].scale / scale))
    return torch.cat(distinct).float(), mapping.joined(blocks)


def _take_whole(stored: dict[str, Tensor], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """What ``modules_to_save`` and ``bias`` trained, where it differs from the base. It is removed from ``stored``."""
    if not stored:
        return {}
    for key in [key for key in stored if ".base_layer." in key]:
        stored[key.replace(".base_layer.", ".")] = stored.pop(key)
    is_tied = checkpoint.architecture.is_tied
    head = stored.pop("lm_head.weight", None) if is_tied else None
    reader, whole = Reader(checkpoint), {}
    for name, mapping in checkpoint.table.items():
        for tensor in mapping.tensors:
            keys = {f"{module}.{tensor}": rows for module, rows in mapping.rows.items()}
            if not any(renamed(key) in stored for key in keys) and not (name == EMBEDDING and head is not None):
                continue
            base = [reader.read(key, slice(0, rows)).float() for key, rows in keys.items()]
            new = [stored.pop(renamed(key), old).float() for key, old in zip(keys, base, strict=True)]
            for key, old, part in zip(keys, base, new, strict=True):
                if part.shape != old.shape:
                    shapes = f"{tuple(part.shape)}, and {checkpoint.name} has {tuple(old.shape)}"
                    raise Mc2ValueError(f"it has {key} as {shapes}.")
            if is_tied and name == EMBEDDING and not torch.equal(new[0], base[0] if head is None else head.float()):
                raise Mc2ValueError("it has an embedding and an output layer that differ, and the model ties them.")
            if not all(map(torch.equal, base, new)):
                whole[f"{name}.{tensor}"] = mapping.joined(new)
    return whole


def _targets(adapted: list[str], checkpoint: Checkpoint) -> list[str]:
    """The last part of a name, where every such layer is adapted."""
    partly = {name.rpartition(".")[2] for name in checkpoint.table.keys() - set(adapted)}
    return list(dict.fromkeys(name if (last := name.rpartition(".")[2]) in partly else last for name in adapted))
