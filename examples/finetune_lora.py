"""Fine-tunes distilgpt2 with LoRA, under tensor and sequence parallelism, and saves the adapter.

pip install -e ".[examples]"
torchrun --standalone --nproc-per-node 2 -m mc2 run examples/finetune_lora.py --use-mc2 [--text FILE]
"""

import gpt2
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from transformers import GPT2LMHeadModel

import mc2


def main() -> None:
    parser = gpt2.argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--output", default="adapter.safetensors")
    args = parser.parse_args()

    gpt2.start_ranks()
    training, held_out = gpt2.read_sequences(args)
    source = GPT2LMHeadModel.from_pretrained(args.model).eval()
    model = gpt2.to_megatron(source)
    with torch.no_grad():
        rows = held_out[:2].cpu()
        theirs = F.cross_entropy(source(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()).item()
    ours = gpt2.mean_loss(model, held_out[:2])
    gpt2.say(f"loss before tuning: Megatron {ours:.6f}, transformers {theirs:.6f}")
    if not abs(ours - theirs) <= 1e-4:
        raise SystemExit(f"The losses differ by more than 1e-4, so {args.model} was not converted rightly.")
    del source

    mc2.lora.inject(model, rank=args.rank, alpha=2 * args.rank)
    ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=args.lr, weight_decay=0.0), [ddp])
    before = gpt2.mean_loss(model, held_out)
    picks = torch.randint(len(training), (args.steps, args.batch_size), generator=torch.Generator("cpu").manual_seed(0))
    for step, pick in enumerate(picks, start=1):
        ddp.zero_grad_buffer()
        loss = gpt2.token_losses(ddp, training[pick]).mean()
        loss.backward()
        finalize_model_grads([ddp])  # sums the replicated factors' gradients
        optimizer.step()
        gpt2.say(f"step {step}/{args.steps}: loss {loss.item():.4f}")

    gpt2.say(f"held-out loss: {before:.4f} before, {gpt2.mean_loss(model, held_out):.4f} after")
    mc2.lora.save(model, args.output)
    gpt2.say(f"saved the adapter to {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
