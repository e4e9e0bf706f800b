"""The model to estimate: a preset, or the sizes in a Hugging Face config."""

from mc2.bench.shapes import MODELS, Model
from mc2.core.errors import Mc2ValueError
from mc2.core.files import user_path
from mc2.hf.checkpoint import Checkpoint

_LENGTH = 4096  # as the presets have. A config gives only the longest
_MOST_TOKENS = 2**31


def model_named(name: str) -> Model:
    """A mixture of experts gets an ``ffn`` of 0, since its transfers depend on the routing."""
    if name.lower() in MODELS:
        return MODELS[name.lower()]
    if "/" not in name and not (name and user_path(name).exists()):
        raise Mc2ValueError(
            f"--model {name} is no preset, folder or name on the Hugging Face Hub, such as Qwen/Qwen3-8B. "
            f"The presets are {', '.join(MODELS)}."
        )
    architecture = Checkpoint(name).architecture
    config = architecture.config
    return Model(
        hidden=config["hidden_size"],
        ffn=0 if config["num_moe_experts"] else config["ffn_hidden_size"],
        heads=config["num_attention_heads"],
        query_groups=config["num_query_groups"],
        vocabulary=architecture.gpt["vocab_size"],
        length=_LENGTH,
        batch=1,
        head_size=config["kv_channels"],
    )


def check_split(model: Model, ranks: int) -> None:
    """Raise if no release of Megatron would run the model on that many ranks."""
    if undivided := _undivided(model, ranks):
        usable = [str(count) for count in range(2, model.heads + 1) if not _undivided(model, count)]
        fix = f"Give --ranks one of {', '.join(usable)}." if usable else "It has no tensor-parallel size above 1."
        raise Mc2ValueError(f"Megatron cannot split the model's {undivided} over {ranks} ranks. {fix}")
    if model.length % ranks:
        raise Mc2ValueError(
            f"{ranks} ranks do not divide the sequence length {model.length}. "
            f"Try --seq-length {model.length + -model.length % ranks}."
        )
    if model.length * model.batch > _MOST_TOKENS:
        raise Mc2ValueError(
            f"no device holds {model.length * model.batch:,} tokens. Lower --seq-length or --micro-batch-size."
        )


def _undivided(model: Model, ranks: int) -> str | None:
    if model.heads % ranks:
        return f"{model.heads} attention heads"
    if (model.query_groups % ranks and ranks % model.query_groups) or model.qkv % ranks:
        return f"{model.query_groups} query groups"
    return f"MLP of width {model.ffn}" if model.ffn % ranks else None
