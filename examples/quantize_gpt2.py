"""Measures distilgpt2's perplexity on held-out text, in fp32 and after mc2.quantize.

pip install -e ".[examples]"
torchrun --standalone --nproc-per-node 2 -m mc2 run examples/quantize_gpt2.py --use-mc2 [--text FILE]
"""

import math

import gpt2
import torch.distributed as dist
from transformers import GPT2LMHeadModel

import mc2


def main() -> None:
    parser = gpt2.argument_parser(__doc__)
    parser.set_defaults(held_out=64)  # on fewer tokens, chance moves the result by as much as quantizing does
    args = parser.parse_args()
    gpt2.start_ranks()
    _, held_out = gpt2.read_sequences(args)
    source = GPT2LMHeadModel.from_pretrained(args.model)
    wide = math.exp(gpt2.mean_loss(gpt2.to_megatron(source), held_out))
    gpt2.say(f"fp32: perplexity {wide:.3f} on {held_out[:, 1:].numel()} tokens")
    for kind in ("int8", "fp8"):
        model = mc2.quantize(gpt2.to_megatron(source).requires_grad_(False), kind)
        narrow = math.exp(gpt2.mean_loss(model, held_out))
        gpt2.say(f"{kind}: perplexity {narrow:.3f} ({narrow / wide - 1:+.2%})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
