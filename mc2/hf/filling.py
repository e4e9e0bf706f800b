"""Giving a GPTModel that is already built the weights and the behaviour of a Hugging Face checkpoint."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from mc2.core.errors import Mc2ValueError
from mc2.hf import attention
from mc2.hf.architecture import NEUTRAL, Architecture
from mc2.hf.checkpoint import Checkpoint, Reader
from mc2.hf.names import EMBEDDING, OUTPUT, WeightMapping, in_local_spec
from mc2.layers.model_layers import Model, chunks_of, named_modules
from mc2.layers.vocabulary import LABEL_SMOOTHING, PaddingMask, PadTokenMask


class _Shard(NamedTuple):
    """This rank's part of one tensor of the table."""

    module: str
    name: str
    tensor: Tensor  # a parameter, or one expert's view of one
    owner: Any


@torch.no_grad()
def fill(model: Model, checkpoint: Checkpoint, *, weights: bool = True) -> None:
    """Read this rank's slices, and set up RoPE, windows and the vocabulary's padding. It makes no collective.

    Call it before DDP and ``mc2.quantize``. ``weights=False`` is for a model that will get them from elsewhere.
    """
    for chunk in chunks_of(model):
        gpt = next(module for _, module, _ in named_modules(chunk) if hasattr(module, "decoder"))
        _check_architecture(gpt, checkpoint)
        shards = list(_shards(gpt))
        _check_shards(gpt, shards, checkpoint)
        reader = Reader(checkpoint) if weights else None
        for shard in shards:
            mapping = checkpoint.table[shard.module]
            if shard.name == "bias" and not mapping.has_bias:  # Megatron has one switch for all of a layer's biases
                shard.tensor.zero_().requires_grad_(False)
            elif reader:
                _read_into(shard, mapping, reader)
            _tag_as_split(shard, mapping)
        for hook in vars(gpt).get("mc2_hooks", ()):  # from before a subclass rebuilt some of the layers
            hook.remove()
        gpt.mc2_hooks = [*attention.adapt(gpt, checkpoint.architecture), *_watch_tokens(gpt, checkpoint.architecture)]
        gpt.mc2_checkpoint = checkpoint


def _watch_tokens(gpt: Any, architecture: Architecture) -> Iterator[RemovableHandle]:
    if gpt.pre_process:
        yield gpt.embedding.register_forward_pre_hook(_check_batch, with_kwargs=True)
    if gpt.pre_process and (token := architecture.pad_token) is not None:
        yield gpt.embedding.word_embeddings.register_forward_hook(PadTokenMask(token), with_kwargs=True)
    if gpt.vocab_size > (words := architecture.gpt["vocab_size"]):
        LABEL_SMOOTHING.apply()
        if gpt.post_process:
            yield gpt.output_layer.register_forward_hook(PaddingMask(words))


def _check_batch(embedding: Any, args: Any, kwargs: Any) -> None:
    """Megatron would fail on these in a reshape or an assertion."""
    shape, config = (args[0] if args else kwargs["input_ids"]).shape, embedding.config
    if 0 in shape:
        raise Mc2ValueError(f"the batch of shape {tuple(shape)} has no tokens. Skip it, on every rank.")
    if config.sequence_parallel and shape[-1] % (size := config.tensor_model_parallel_size):
        raise Mc2ValueError(
            f"the sequence length {shape[-1]} is not divisible by the group size {size}. "
            f"Pad the sequence to a multiple of {size}, or load the model with sequence_parallel=False."
        )


def check_config(config: Any, checkpoint: Checkpoint) -> None:
    wanted: dict[str, Any] = NEUTRAL | checkpoint.architecture.config
    # Any value of these gives the same model.
    unused = ["add_qkv_bias"] * wanted["add_bias_linear"] + ["ffn_hidden_size"] * all(checkpoint.architecture.is_sparse)
    for name, value in wanted.items():
        if name not in (*unused, "moe_layer_freq"):  # the last has many forms, so the tensors are checked instead
            _check_equal(name, getattr(config, name, value), value, checkpoint)


def _check_equal(name: str, found: Any, wanted: Any, checkpoint: Checkpoint) -> None:
    if found != wanted and (found or wanted):
        raise Mc2ValueError(f"{name} is {found!r}, and the model {checkpoint.name} needs {wanted!r}.")


def _check_architecture(gpt: Any, checkpoint: Checkpoint) -> None:
    check_config(gpt.config, checkpoint)
    wanted = checkpoint.architecture.gpt
    for name in ("share_embeddings_and_output_weights", "position_embedding_type", "rotary_percent"):
        _check_equal(name, getattr(gpt, name), wanted[name], checkpoint)
    if gpt.vocab_size < wanted["vocab_size"]:
        _check_equal("vocab_size", gpt.vocab_size, wanted["vocab_size"], checkpoint)


def _shards(gpt: Any) -> Iterator[_Shard]:
    experts: list[int] = []
    for path, module, _ in named_modules(gpt):
        experts = getattr(module, "local_expert_indices", experts)
        for name, parameter in module.named_parameters(recurse=False):
            if grouped := re.fullmatch(r"(.+\.mlp\.experts)(\.linear_fc[12])?", path):
                for expert, linear, tensor in _ungrouped(module, grouped[2], name, len(experts), gpt.config):
                    yield _Shard(f"{grouped[1]}.local_experts.{experts[expert]}{linear}", "weight", tensor, module)
            elif name not in ("lora_A", "lora_B") and parameter.numel():
                yield _Shard(*in_local_spec(f"{path}.{name}"), parameter, module)


def _ungrouped(module: Any, linear: str | None, name: str, count: int, config: Any) -> list[tuple[int, str, Tensor]]:
    """Each local expert's number, linear and ``[out, in]`` weight, as the grouped matmul reads the parameter."""
    tensor, number = getattr(module, name), re.fullmatch(r"weight(\d+)", name)
    if linear and number:  # TransformerEngine's, and MindSpeed's like it
        return [(int(number[1]), linear, tensor)]
    if number:  # GroupedMLP's weight1 and weight2
        linear = f".linear_fc{number[1]}"
    elif not (linear and name == "weight" and type(module).__name__.startswith("MindSpeedTEPerformance")):
        raise Mc2ValueError(f"mc2.hf does not know how {type(module).__name__} stores {name}. Use other experts.")
    shape = (config.hidden_size, -1) if linear == ".linear_fc1" else (-1, config.hidden_size)
    return [(expert, linear, weight.t()) for expert, weight in enumerate(tensor.data.view(count, *shape))]


def _check_shards(gpt: Any, shards: list[_Shard], checkpoint: Checkpoint) -> None:
    for shard in shards:
        key, mapping = f"{shard.module}.{shard.name}", checkpoint.table.get(shard.module)
        if mapping is None or shard.name not in ("weight", "bias"):
            raise Mc2ValueError(f"the model has {key}, and {checkpoint.name} has nothing to put there.")
        if shard.tensor.is_meta or shard.tensor.itemsize == 1:
            raise Mc2ValueError(f"{key} is quantized or on the meta device, so it cannot take {checkpoint.name}'s.")
        shape, dim = list(shard.tensor.shape), _split_dim(shard, mapping)
        if dim is not None:
            shape[dim] *= _position(shard, mapping)[1]
        if shard.module in (EMBEDDING, OUTPUT):
            shape[0] = min(shape[0], mapping.shape()[0])
        _check_equal(f"the shape of {key}", tuple(shape), mapping.shape(shard.name), checkpoint)
    # A spec can leave out what the config asks for, such as the norms of the queries and keys.
    held, numbers = {shard.module for shard in shards}, {str(layer.layer_number - 1) for layer in gpt.decoder.layers}
    for module in checkpoint.table.keys() - held:
        if module.startswith("decoder.layers.") and module.split(".")[2] in numbers and ".experts." not in module:
            raise Mc2ValueError(f"{checkpoint.name} needs {module}, which the model's layer spec lacks.")


def _split_dim(shard: _Shard, mapping: WeightMapping) -> int | None:
    return None if shard.name == "bias" and mapping.split == 1 else mapping.split


def _position(shard: _Shard, mapping: WeightMapping) -> tuple[int, int]:
    """This rank's number among those that split the tensor, and their count."""
    from megatron.core import parallel_state

    if ".experts." not in shard.module:
        group = getattr(shard.owner, "tp_group", None) or parallel_state.get_tensor_model_parallel_group()
    elif shard.tensor.shape == mapping.shape(shard.name):  # MindSpeed can give a tensor-parallel rank whole experts
        return 0, 1
    else:
        group = parallel_state.get_expert_tensor_parallel_group()
    return group.rank(), group.size()


def _read_into(shard: _Shard, mapping: WeightMapping, reader: Reader) -> None:
    tensor, dim = shard.tensor, _split_dim(shard, mapping)
    rank = 0 if dim is None else _position(shard, mapping)[0]
    columns = [slice(rank * tensor.shape[1], (rank + 1) * tensor.shape[1])] if dim == 1 else []
    length, first = len(tensor) // (1 + mapping.is_gated), rank * (dim == 0)
    rows = slice(first * length, (first + 1) * length)
    at = 0
    # A gated layer's shard is its part of the gate, then its part of the other half.
    for module, run in (
        [(half, rows) for half in mapping.rows] if mapping.is_gated else mapping.runs(rows.start, rows.stop)
    ):
        part = reader.read(f"{module}.{shard.name}", run, *columns)
        tensor[at : at + len(part)].copy_(part)
        at += len(part)
    tensor[at:].zero_()  # the vocabulary's padding


def _tag_as_split(shard: _Shard, mapping: WeightMapping) -> None:
    """Megatron tags a weight only as it initializes it. Without tags, the gradient norm has one rank's part."""
    if (dim := _split_dim(shard, mapping)) is not None and not hasattr(shard.tensor, "tensor_model_parallel"):
        vars(shard.tensor).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=1 + mapping.is_gated)
