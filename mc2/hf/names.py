"""The one table of names and row orders between Megatron's modules and Hugging Face's, for both directions."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mc2.hf.architecture import Architecture

EMBEDDING, OUTPUT = "embedding.word_embeddings", "output_layer"
_INSIDE_A_LINEAR = {  # where TransformerEngine's spec and mc2's keep a norm
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
}


class WeightMapping(NamedTuple):
    """One of Megatron's modules, unsplit, as the rows of Hugging Face's."""

    rows: dict[str, int]  # of each Hugging Face module
    columns: int | None = None  # a norm has none
    split: int | None = None  # the dimension that tensor parallelism cuts
    has_bias: bool = False
    turns: int = 1  # how often the modules are interleaved: for q, k and v, once for each key-value head

    @property
    def is_gated(self) -> bool:
        return len(self.rows) == 2

    @property
    def tensors(self) -> tuple[str, ...]:
        return ("weight", "bias") if self.has_bias else ("weight",)

    def shape(self, tensor: str = "weight", module: str | None = None) -> tuple[int, ...]:
        """The shape of the whole tensor, or of the part that Hugging Face keeps in ``module``."""
        rows = self.rows[module] if module else sum(self.rows.values())
        return (rows, self.columns) if self.columns and tensor == "weight" else (rows,)

    def runs(self, start: int, stop: int) -> Iterator[tuple[str, slice]]:
        """Where those rows of the whole come from, in order."""
        at = 0
        for turn in range(self.turns):
            for module, rows in self.rows.items():
                length = rows // self.turns
                if (low := max(start - at, 0)) < (high := min(stop - at, length)):
                    yield module, slice(turn * length + low, turn * length + high)
                at += length

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.unflatten(0, (self.turns, -1)) for part in parts], 1).flatten(0, 1)

    def parted(self, whole: Tensor) -> dict[str, Tensor]:
        parts = whole.unflatten(0, (self.turns, -1)).split([rows // self.turns for rows in self.rows.values()], 1)
        return {module: part.flatten(0, 1) for module, part in zip(self.rows, parts, strict=True)}


def table_of(architecture: Architecture) -> dict[str, WeightMapping]:
    """Each module's mapping, by the local spec's names, with layers and experts numbered across all ranks."""
    config, words = architecture.config, architecture.gpt["vocab_size"]
    hidden, is_tied = config["hidden_size"], architecture.is_tied
    table = {
        EMBEDDING: WeightMapping({"model.embed_tokens": words}, hidden, 0),
        OUTPUT: WeightMapping({"model.embed_tokens" if is_tied else "lm_head": words}, hidden, 0),
        "decoder.final_layernorm": WeightMapping({"model.norm": hidden}),
    }
    for layer, is_sparse in enumerate(architecture.is_sparse):
        for name, mapping in _layer(architecture, is_sparse):
            rows = {f"model.layers.{layer}.{module}": count for module, count in mapping.rows.items()}
            table[f"decoder.layers.{layer}.{name}"] = mapping._replace(rows=rows)
    return table


def _layer(architecture: Architecture, is_sparse: bool) -> Iterator[tuple[str, WeightMapping]]:
    config, family, bias = architecture.config, architecture.family, architecture.attention_bias
    hidden, head, groups = config["hidden_size"], config["kv_channels"], config["num_query_groups"]
    queries, keys = head * config["num_attention_heads"], head * groups
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    yield "input_layernorm", WeightMapping({"input_layernorm": hidden})
    yield "self_attention.linear_qkv", WeightMapping(qkv, hidden, 0, bias or family.qkv_bias, groups)
    yield "self_attention.linear_proj", WeightMapping({"self_attn.o_proj": hidden}, queries, 1, bias)
    for kind in "qk" if family.qk_norm else "":
        yield f"self_attention.{kind}_layernorm", WeightMapping({f"self_attn.{kind}_norm": head})
    yield "pre_mlp_layernorm", WeightMapping({"post_attention_layernorm": hidden})

    def mlp(ours: str, theirs: str, linears: Sequence[str], width: int) -> Iterator[tuple[str, WeightMapping]]:
        gate, up, down = (f"{theirs}.{linear}" for linear in linears)
        yield f"{ours}.linear_fc1", WeightMapping({gate: width, up: width}, hidden, 0, architecture.mlp_bias)
        yield f"{ours}.linear_fc2", WeightMapping({down: hidden}, width, 1, architecture.mlp_bias)

    if not is_sparse:
        yield from mlp("mlp", "mlp", ("gate_proj", "up_proj", "down_proj"), config["ffn_hidden_size"])
        return
    yield "mlp.router", WeightMapping({f"{family.moe}.gate": config["num_moe_experts"]}, hidden)
    for i in range(config["num_moe_experts"]):
        names = f"mlp.experts.local_experts.{i}", f"{family.moe}.experts.{i}"
        yield from mlp(*names, family.expert_linears, config["moe_ffn_hidden_size"])


def in_local_spec(key: str) -> tuple[str, str]:
    """The table's name for a parameter's module, and the parameter's own, whichever spec the model has."""
    if (found := re.fullmatch(r"(decoder\.layers\.\d+\.)(.+)", key)) and found[2] in _INSIDE_A_LINEAR:
        key = found[1] + _INSIDE_A_LINEAR[found[2]]
    module, _, tensor = key.rpartition(".")
    return module, tensor


class Stack(NamedTuple):
    """An expert's place in the 3-D tensors that transformers 5 keeps, and can save."""

    name: str
    expert: int
    first_row: int


def stack_of(mapping: WeightMapping, module: str) -> Stack | None:
    if not (found := re.fullmatch(r"(model\.layers\.\d+)\.\w+\.experts\.(\d+)\.\w+", module)):
        return None
    name = f"{found[1]}.mlp.experts.{'gate_up_proj' if mapping.is_gated else 'down_proj'}"
    return Stack(name, int(found[2]), list(mapping.rows).index(module) * mapping.rows[module])


def renamed(name: str) -> str:
    """The name that transformers 5 gives a module of Mixtral."""
    return name.replace(".block_sparse_moe.", ".mlp.")
