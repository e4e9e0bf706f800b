"""Loads a Hugging Face GPT-2, such as distilbert/distilgpt2, into a tensor-parallel Megatron GPTModel."""

import argparse
import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from transformers import AutoTokenizer, GPT2LMHeadModel

LINEARS = {
    "attn.c_attn": "self_attention.linear_qkv",
    "attn.c_proj": "self_attention.linear_proj",
    "mlp.c_fc": "mlp.linear_fc1",
    "mlp.c_proj": "mlp.linear_fc2",
}
NORMS = {"ln_1": "input_layernorm", "ln_2": "pre_mlp_layernorm"}


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file (default: Python's language reference)")
    parser.add_argument("--seq-length", type=int, default=128)
    parser.add_argument("--held-out", type=int, default=16, help="sequences at the text's end that are only evaluated")
    return parser


def start_ranks() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Launch this with: torchrun --standalone --nproc-per-node 2 -m mc2 run SCRIPT --use-mc2")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(dist.get_world_size())
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def read_sequences(args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """The text as rows of ``seq_length + 1`` tokens: those to train on, and those held out."""
    from pydoc_data.topics import topics

    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {args.text}: {error}. Name a text file that is saved as UTF-8.") from error
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) <= 2 * args.seq_length:
        raise SystemExit(f"The text has {len(tokens)} tokens. Give over {2 * args.seq_length}, or lower --seq-length.")
    rows = tokens.unfold(0, args.seq_length + 1, args.seq_length).to(torch.cuda.current_device())
    held_out = max(1, min(args.held_out, len(rows) // 4))
    return rows[:-held_out], rows[-held_out:]


def token_losses(model: torch.nn.Module, rows: Tensor) -> Tensor:
    positions = torch.arange(rows.shape[1] - 1, device=rows.device)
    future = (positions[None] > positions[:, None])[None, None]
    return model(rows[:, :-1], positions.expand(len(rows), -1), future, labels=rows[:, 1:])


@torch.no_grad()
def mean_loss(model: torch.nn.Module, rows: Tensor) -> float:
    return torch.cat([token_losses(model, batch) for batch in rows.split(4)]).mean().item()


def shard(whole: Tensor, dim: int) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    return whole.chunk(group.size(), dim)[group.rank()]


def by_head(outputs: Tensor, heads: int) -> Tensor:
    """GPT-2 orders the output features q, k, v. Megatron orders them by head, with q, k and v inside each."""
    return outputs.unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)


def to_megatron(source: GPT2LMHeadModel) -> GPTModel:
    settings, world = source.config, parallel_state.get_tensor_model_parallel_world_size()
    config = TransformerConfig(
        num_layers=settings.n_layer,
        hidden_size=settings.n_embd,
        ffn_hidden_size=settings.n_inner,
        num_attention_heads=settings.n_head,
        layernorm_epsilon=settings.layer_norm_epsilon,
        activation_func=partial(F.gelu, approximate="tanh"),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=world,
        sequence_parallel=world > 1,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    padding = -settings.vocab_size % (128 * world)
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        settings.vocab_size + padding,
        settings.n_positions,
        share_embeddings_and_output_weights=True,
    )
    model.load_state_dict(_state(source.transformer.state_dict(), settings.n_layer, settings.n_head, padding))

    is_padding = shard(torch.arange(settings.vocab_size + padding) >= settings.vocab_size, 0)
    model.output_layer.register_forward_hook(
        lambda layer, inputs, result: (result[0].masked_fill(is_padding.to(result[0].device), -1e4), result[1])
    )
    return model.cuda()


def _state(theirs: dict[str, Tensor], layers: int, heads: int, padding: int) -> dict[str, Tensor]:
    state = {
        "embedding.word_embeddings.weight": shard(F.pad(theirs["wte.weight"], (0, 0, 0, padding)), 0),
        "embedding.position_embeddings.weight": theirs["wpe.weight"],
        "decoder.final_layernorm.weight": theirs["ln_f.weight"],
        "decoder.final_layernorm.bias": theirs["ln_f.bias"],
    }
    for layer in range(layers):
        for old, new in (NORMS | LINEARS).items():
            weight, bias = theirs[f"h.{layer}.{old}.weight"], theirs[f"h.{layer}.{old}.bias"]
            if old in LINEARS:
                weight = weight.t()  # Conv1D stores [in, out]
                if old == "attn.c_attn":
                    weight, bias = by_head(weight, heads), by_head(bias, heads)
                weight, bias = (shard(weight, 1), bias) if "c_proj" in old else (shard(weight, 0), shard(bias, 0))
            state |= {f"decoder.layers.{layer}.{new}.weight": weight, f"decoder.layers.{layer}.{new}.bias": bias}
    return state
