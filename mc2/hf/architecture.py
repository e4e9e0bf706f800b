"""What a Hugging Face config means in Megatron's terms. Each key that changes the model is applied or refused here."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mc2.core.errors import Mc2ValueError


@dataclasses.dataclass(frozen=True)
class Family:
    """A config may hold any key, and transformers reads only those of its family."""

    keys: str  # beside _COMMON_KEYS
    qkv_bias: bool = False
    qk_norm: bool = False
    moe: str | None = None  # the name of the module that holds the router and the experts
    expert_linears: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @property
    def applied(self) -> set[str]:
        return {*_COMMON_KEYS.split(), *self.keys.split()}


_COMMON_KEYS = """
model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
hidden_act rms_norm_eps tie_word_embeddings pad_token_id attention_dropout max_position_embeddings
rope_parameters rope_scaling rope_theta partial_rotary_factor original_max_position_embeddings
"""
_QWEN = "use_sliding_window sliding_window max_window_layers"
_EXPERTS = "num_experts num_local_experts num_experts_per_tok output_router_logits router_aux_loss_coef"
_QWEN_EXPERTS = f"{_EXPERTS} moe_intermediate_size norm_topk_prob decoder_sparse_step mlp_only_layers"
FAMILIES = {
    "llama": Family("attention_bias mlp_bias"),
    "mistral": Family("sliding_window layer_types"),
    "qwen2": Family(f"{_QWEN} layer_types", qkv_bias=True),
    "qwen3": Family(f"{_QWEN} layer_types attention_bias", qk_norm=True),
    "mixtral": Family(
        f"{_EXPERTS} router_jitter_noise sliding_window", moe="block_sparse_moe", expert_linears=("w1", "w3", "w2")
    ),
    "qwen3_moe": Family(f"{_QWEN} {_QWEN_EXPERTS} attention_bias", qk_norm=True, moe="mlp"),
}
_WITHOUT_EFFECT = {"initializer_range", "use_cache", "pretraining_tp", "bos_token_id", "eos_token_id"}
NEUTRAL = {
    "activation_func_clamp_value": None,
    "apply_residual_connection_post_layernorm": False,
    "attention_output_gate": False,
    "attn_logit_softcapping": None,
    "experimental_attention_variant": None,
    "glu_linear_offset": 0.0,
    "layernorm_zero_centered_gamma": False,
    "moe_apply_probs_on_input": False,
    "moe_mlp_glu_interleave_size": None,
    "moe_router_enable_expert_bias": False,
    "moe_router_force_biased": None,
    "moe_router_force_load_balancing": False,
    "moe_router_group_topk": None,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "moe_shared_expert_intermediate_size": None,
    "multi_latent_attention": False,
    "no_rope_freq": None,
    "qk_l2_norm": False,
    "rotary_interleaved": False,
    "softmax_scale": None,
    "softmax_type": "vanilla",
    "use_mup": False,
    "window_size": None,
}
"""TransformerConfig's fields that must keep these values, or the model changes. A release may lack some."""
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")


@dataclasses.dataclass(frozen=True)
class Rope:
    kind: str
    parameters: dict[str, Any]
    frequencies: Tensor
    attention_factor: float  # on both the query and the key
    longest: int | None  # above this length, transformers changes the frequencies


class Architecture:
    """``config`` and ``gpt`` are the TransformerConfig's fields and GPTModel's arguments that define the model.

    ``training`` has the fields that act only in training, which a user may change. ``gpt["vocab_size"]`` is unpadded.
    """

    def __init__(self, stored: dict[str, Any]) -> None:
        self.family = _family_of(stored)
        self.theirs = theirs = _their_config(stored, self.family)
        self.attention_bias, self.mlp_bias = bool(self._read("attention_bias")), bool(self._read("mlp_bias"))
        self.is_tied = bool(theirs.tie_word_embeddings)
        self.windows = self._windows()
        head = getattr(theirs, "head_dim", None) or theirs.hidden_size // theirs.num_attention_heads
        self.rope = _rope(theirs, head)
        self.training: dict[str, Any] = {"attention_dropout": theirs.attention_dropout or 0.0, "hidden_dropout": 0.0}
        self.config: dict[str, Any] = {
            "num_layers": theirs.num_hidden_layers,
            "hidden_size": theirs.hidden_size,
            "ffn_hidden_size": theirs.intermediate_size,
            "num_attention_heads": theirs.num_attention_heads,
            "num_query_groups": theirs.num_key_value_heads,
            "kv_channels": head,
            "normalization": "RMSNorm",
            "layernorm_epsilon": theirs.rms_norm_eps,
            "gated_linear_unit": True,
            "activation_func": F.silu,
            "add_bias_linear": self.attention_bias or self.mlp_bias,
            "add_qkv_bias": self.family.qkv_bias or self.attention_bias or self.mlp_bias,
            "qk_layernorm": self.family.qk_norm,
            "num_moe_experts": None,
        }
        self.gpt: dict[str, Any] = {
            "vocab_size": theirs.vocab_size,
            "max_sequence_length": theirs.max_position_embeddings,
            "share_embeddings_and_output_weights": self.is_tied,
            "position_embedding_type": "rope",
            "rotary_percent": 1.0,
            "rotary_base": int(base) if (base := self.rope.parameters["rope_theta"]) % 1 == 0 else base,
        }
        self.is_sparse = [False] * theirs.num_hidden_layers
        if self.family.moe:
            self._add_experts()
        # nn.Embedding counts a negative one from the end, and older Llama configs have -1.
        pad, words = theirs.pad_token_id, theirs.vocab_size
        self.pad_token: int | None = pad % words if pad is not None and -words <= pad < words else None
        if theirs.hidden_act not in ("silu", "swish"):
            raise _refusal("hidden_act", theirs.hidden_act, "mc2.hf knows only silu")

    def _read(self, key: str) -> Any:
        return getattr(self.theirs, key, None)

    def _windows(self) -> list[int | None]:
        """How many tokens each layer's attention sees, if not all."""
        window = self._read("sliding_window") if getattr(self.theirs, "use_sliding_window", True) else None
        # Before 4.53, transformers does not fill in layer_types. Qwen3-MoE has its window in every layer.
        first = 0 if self.family.moe else self._read("max_window_layers") or 0
        layers = range(self.theirs.num_hidden_layers)
        kinds = self._read("layer_types") or ["full_attention" if i < first else "sliding_attention" for i in layers]
        if len(kinds) != len(layers):
            raise _refusal("layer_types", kinds, f"{len(layers)} layers")
        if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
            raise _refusal("layer_types", min(unknown), "mc2.hf knows full_attention and sliding_attention")
        return [window if kind == "sliding_attention" else None for kind in kinds]

    def _add_experts(self) -> None:
        theirs, is_qwen = self.theirs, self.theirs.model_type == "qwen3_moe"
        experts, top = theirs.num_experts if is_qwen else theirs.num_local_experts, theirs.num_experts_per_tok
        every, dense = (theirs.decoder_sparse_step, theirs.mlp_only_layers or ()) if is_qwen else (1, ())
        self.is_sparse = [experts > 0 and i not in dense and (i + 1) % every == 0 for i in range(len(self.is_sparse))]
        if not any(self.is_sparse):
            return
        is_normalized = not is_qwen or theirs.norm_topk_prob
        if self.attention_bias:
            raise _refusal("attention_bias", True, "Megatron would give the router and the experts a bias too")
        if top == 1 and is_normalized:
            raise _refusal("num_experts_per_tok", 1, "Megatron's router cannot normalize a single probability")
        if not is_qwen and theirs.router_jitter_noise:
            why = "Megatron's noise does not reach the experts. It acts only in training, so set it to 0 in a copy"
            raise _refusal("router_jitter_noise", theirs.router_jitter_noise, why)
        self.config |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": theirs.moe_intermediate_size if is_qwen else theirs.intermediate_size,
            "moe_router_topk": top,
            "moe_router_pre_softmax": not is_normalized,
            "moe_layer_freq": 1 if all(self.is_sparse) else list(map(int, self.is_sparse)),
        }
        # transformers has one balancing loss for all layers. Megatron sums one for each, and divides by top.
        weight = theirs.router_aux_loss_coef * top / sum(self.is_sparse)
        self.training["moe_aux_loss_coeff"] = weight if theirs.output_router_logits else 0.0


def _refusal(key: str, value: Any, why: str) -> ValueError:
    return Mc2ValueError(f"its config.json has {key} = {value!r}, and {why}.")


def _family_of(stored: dict[str, Any]) -> Family:
    if (kind := str(stored.get("model_type"))) not in FAMILIES:
        raise _refusal("model_type", kind, f"mc2.hf knows only {', '.join(FAMILIES)}")
    if stored.get("quantization_config"):
        raise Mc2ValueError(
            "its config.json has a quantization_config. Name the 16-bit model, and call mc2.quantize on it."
        )
    if code := [file for key, file in (stored.get("auto_map") or {}).items() if key.startswith("AutoModel")]:
        why = f"mc2 runs no code from a model. If transformers' own {kind} is the same model, drop auto_map from a copy"
        raise _refusal("auto_map", code[0], why)
    if not stored.get("is_causal", True) or stored.get("per_layer_config"):
        key = "per_layer_config" if stored.get("per_layer_config") else "is_causal"
        raise _refusal(key, stored[key], "mc2.hf builds causal models whose layers are alike")
    return FAMILIES[kind]


def _their_config(stored: dict[str, Any], family: Family) -> Any:
    """transformers' config object, from the applied keys and the family's defaults, whichever release saved them."""
    import transformers

    # A later release may give the family an option. A key that it does not declare is one that it ignores.
    declared = transformers.AutoConfig.for_model(stored["model_type"]).to_dict()
    options = declared.keys() - transformers.PretrainedConfig().to_dict().keys() - family.applied - _WITHOUT_EFFECT
    for key in sorted(options & stored.keys()):
        if stored[key] != declared[key]:
            raise _refusal(key, stored[key], f"mc2.hf does not know that option. It loads only {declared[key]!r}")
    given = {key: stored[key] for key in family.applied & stored.keys()}
    # transformers 4 and 5 both read the key names of 4. If several are given, the one that 5 prefers wins.
    rope = given.pop("rope_scaling", None) or given.get("rope_parameters") or {}
    given.pop("rope_parameters", None)
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise _refusal("rope_parameters", rope, "mc2.hf knows only one set of them for all layers")
    given |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope:
        given["rope_scaling"] = dict(rope)
    if counts := {given.pop(key) for key in ("num_experts", "num_local_experts") if key in given}:
        if len(counts) > 1:
            raise _refusal("num_experts", stored["num_experts"], "another num_local_experts. Drop one from a copy")
        given["num_experts" if stored["model_type"] == "qwen3_moe" else "num_local_experts"] = counts.pop()
    try:
        return transformers.AutoConfig.for_model(**given)
    except Exception as error:  # its validators' errors share no other base
        raise Mc2ValueError(f"transformers refuses its config.json: {error}") from error


def _rope(theirs: Any, head: int) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    outside = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")  # in release 4
    parameters = dict(getattr(theirs, "rope_scaling", None) or {})
    parameters |= {key: value for key in outside if (value := getattr(theirs, key, None)) is not None}
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    if kind not in _ROPE_TYPES:
        raise _refusal("rope_type", kind, f"mc2.hf knows only {', '.join(_ROPE_TYPES)}")
    if (share := parameters.get("partial_rotary_factor")) not in (None, 1):
        raise _refusal("partial_rotary_factor", share, "this family rotates the whole head")
    with torch.device("cpu"):
        if kind == "default":
            frequencies, factor = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head, 2).float() / head), 1.0
        else:
            frequencies, factor = ROPE_INIT_FUNCTIONS[kind](theirs, device="cpu")
    original = parameters.get("original_max_position_embeddings") or theirs.max_position_embeddings
    longest = {"dynamic": theirs.max_position_embeddings, "longrope": original}.get(kind)
    return Rope(kind, parameters, frequencies, factor, longest)
