"""``--mc2-hf-model``: the architecture flags, the tokenizer and the starting weights, from a Hugging Face model.

The values go into what Megatron's parser returns. MindSpeed's early look at ``sys.argv`` chooses no patch by them.
"""

import argparse
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from mc2.core.config import current_settings
from mc2.core.errors import Mc2ValueError
from mc2.core.log import say_once
from mc2.hf import filling
from mc2.hf.architecture import NEUTRAL, Architecture
from mc2.hf.checkpoint import Checkpoint, read_json
from mc2.hf.options import keeps_the_model

# Megatron's names for its arguments, where some release's differ from the config's.
_ALSO_CALLED = {
    "layernorm_epsilon": "norm_epsilon",
    "gated_linear_unit": "swiglu",
    "num_moe_experts": "num_experts",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
}
# The parser's groups that describe the network, in Megatron-LM, MindSpeed and MindSpeed-LLM. A flag in one of them is
# refused unless it is understood. The other groups hold the data, the optimizer, the layout and a script's own flags.
_NETWORK_GROUPS = re.compile(
    r"network|transformer.(config|block)|^moe(.router)?$|mla|attention$|attention.variant|experimental|architecture"
    r"|module.feature|rotary|position.embedding|alibi|mamba|token.prediction|mhc|dsa|shared.experts|fix.router",
    re.IGNORECASE,
)
# Flags in those other groups that make another function of the same weights, unseen in the built model's config.
_NEVER = ("use_legacy_models", "scale_depth", "swiglu_limit", "squared_relu", "quick_geglu", "mtp_num_layers")
_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "*.jinja")
_TOKENIZER_PATHS = {"HuggingFaceTokenizer": "tokenizer_model", "PretrainedFromHF": "tokenizer_name_or_path"}
_ABSENT: list[Any] = []  # a list, so that a flag can append to a copy of it

_checkpoint = functools.cache(Checkpoint)


def named_checkpoint() -> Checkpoint | None:
    return None if (name := current_settings().hf_model) is None else _checkpoint(os.fspath(name))


def supply(parser: argparse.ArgumentParser, parse: Callable[[Any], Any], args: Any, checkpoint: Checkpoint) -> None:
    """Complete ``args``, or raise. ``parse`` reads the same words again, into a namespace."""
    architecture, flags = checkpoint.architecture, {action.dest: action.option_strings for action in parser._actions}
    fixed, checked, defaults = _fixed(architecture), _checked(architecture), _defaults(architecture)
    if all(architecture.is_sparse):  # no layer has this width
        defaults["ffn_hidden_size"] = fixed.pop("ffn_hidden_size")
    # argparse leaves an attribute alone unless its flag is given, which tells a typed value from a default.
    known = [name for name in (*fixed, *checked, *defaults) if name in flags]
    groups = [group for group in parser._action_groups if _NETWORK_GROUPS.search(group.title or "")]
    others = {action.dest for group in groups for action in group._group_actions} - set(known)
    names = [*known, *others]
    typed = vars(parse(argparse.Namespace(**dict.fromkeys(names, _ABSENT))))
    given = {name: typed[name] for name in names if typed[name] is not _ABSENT}
    wrong = [
        f"{flags[name][0]} sets {name} to {given[name]}, and the model {checkpoint.name} has {value}."
        for name, value in (checked | fixed).items()
        if name in given and given[name] != value and (given[name] or value)
    ] + [
        f"{flags[name][0]} may make {checkpoint.name} another model."
        for name, value in given.items()
        if name in others and value != parser.get_default(name) and not _is_harmless(name, value, args)
    ]
    if wrong:
        raise Mc2ValueError(f"{' '.join(wrong)} Leave the architecture to --mc2-hf-model.")
    vars(args).update({name: x for name, x in (fixed | defaults).items() if name in flags and name not in given})
    _pad_vocabulary(args, checkpoint)
    _supply_tokenizer(args, checkpoint)


def _is_harmless(name: str, value: Any, args: Any) -> bool:
    if name == "pre_tockens":  # MindSpeed's attention looks back only so far
        return bool(value >= (args.seq_length or 0))
    return keeps_the_model(name, value)


def _fixed(architecture: Architecture) -> dict[str, Any]:
    config = {name: x for name, x in architecture.config.items() if name not in ("activation_func", "moe_layer_freq")}
    return _under_both_names(config) | {
        **{name: architecture.gpt[name] for name in ("position_embedding_type", "rotary_percent", "rotary_base")},
        "untie_embeddings_and_output_weights": not architecture.gpt["share_embeddings_and_output_weights"],
        "group_query_attention": True,
    }


def _checked(architecture: Architecture) -> dict[str, Any]:
    """These may stay unset, since ``fill`` sets RoPE's frequencies and the windows itself."""
    kind, rope = architecture.rope.kind, architecture.rope.parameters
    return _under_both_names(NEUTRAL) | {
        **dict.fromkeys(_NEVER, False),
        "use_rope_scaling": kind == "llama3",
        "rope_scaling_factor": rope.get("factor", 1.0),
        "rotary_seq_len_interpolation_factor": rope["factor"] if kind == "linear" else None,
        # The rest are MindSpeed-LLM's. Its other kinds of RoPE would scale the attention a second time.
        "rope_scaling_type": "llama3" if kind == "llama3" else None,
        **{name: rope.get(name) for name in ("low_freq_factor", "high_freq_factor")},
        "original_max_position_embeddings": rope.get("original_max_position_embeddings"),
        "partial_rotary_factor": 1.0,
        "embedding_multiplier_scale": 1.0,
        "sliding_window": architecture.windows[0],
        "norm_topk_prob": not architecture.config.get("moe_router_pre_softmax"),
    }


def _defaults(architecture: Architecture) -> dict[str, Any]:
    return architecture.training | {
        "max_position_embeddings": architecture.gpt["max_sequence_length"],
        "moe_layer_freq": architecture.config.get("moe_layer_freq", 1),  # it has many spellings, and fill checks it
        "tokenizer_type": "PretrainedFromHF" if "mindspeed_llm" in sys.modules else "HuggingFaceTokenizer",
    }


def _under_both_names(values: dict[str, Any]) -> dict[str, Any]:
    return values | {other: values[name] for name, other in _ALSO_CALLED.items() if name in values}


def _pad_vocabulary(args: Any, checkpoint: Checkpoint) -> None:
    """Megatron would go by the tokenizer, which can have fewer tokens than the embedding has rows."""
    words = checkpoint.architecture.gpt["vocab_size"]
    if getattr(args, "padded_vocab_size", None) is None:
        args.padded_vocab_size = words + -words % (args.make_vocab_size_divisible_by * args.tensor_model_parallel_size)
    elif args.padded_vocab_size < words:
        raise Mc2ValueError(
            f"--padded-vocab-size is {args.padded_vocab_size}, and the model {checkpoint.name} has {words} "
            "tokens. Leave it to --mc2-hf-model."
        )


def _supply_tokenizer(args: Any, checkpoint: Checkpoint) -> None:
    if (path := _TOKENIZER_PATHS.get(args.tokenizer_type)) is None or getattr(args, path, None):
        return
    folder = checkpoint.repository.fetch(*_TOKENIZER_FILES)
    config = folder / "tokenizer_config.json"
    # MindSpeed-LLM would run a tokenizer's own code without asking.
    if not config.exists() or read_json(config).get("auto_map"):
        raise Mc2ValueError(
            f"the model {checkpoint.name} has {'code for its' if config.exists() else 'no'} tokenizer. "
            f"Name one with --{path.replace('_', '-')}, or give another --tokenizer-type."
        )
    setattr(args, path, str(folder))


def fill(model: Any) -> None:
    """``--pretrained-checkpoint`` or a checkpoint to resume will replace the weights."""
    if (checkpoint := named_checkpoint()) is None:
        return
    job = sys.modules.get("megatron.training.global_vars")
    words, tokenizer = checkpoint.architecture.gpt["vocab_size"], getattr(job, "_GLOBAL_TOKENIZER", None)
    if tokenizer is not None and tokenizer.vocab_size > words:
        raise Mc2ValueError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and the model {checkpoint.name} has {words}. "
            "Use the model's own tokenizer, or a smaller --vocab-size."
        )
    has_other_base = bool(getattr(getattr(job, "_GLOBAL_ARGS", None), "pretrained_checkpoint", None))
    filling.fill(model, checkpoint, weights=not has_other_base)
    if not has_other_base:
        say_once(f"the weights start from {checkpoint.name}, unless --load has a checkpoint.")
