"""Fine-tunes a Hugging Face model with LoRA in Megatron, on whatever devices there are, and leaves a peft adapter.

pip install ".[hf]"
python examples/finetune_lora.py [--data FILE]
"""

import argparse
import random
from typing import Any

import ranks
import texts
import torch
import torch.distributed as dist

import mc2

SAVE_INTERVAL = 10


def arguments() -> argparse.Namespace:
    parser = ranks.parser(__doc__)
    texts.add_argument(parser)
    parser.add_argument("--output", type=texts.path, default="adapter", help="the peft folder (default: adapter)")
    parser.add_argument("--resume", action="store_true", help="train the adapter in --output for more steps")
    for name, default, meaning in (
        ("steps", 30, "optimizer steps"),
        ("batch-size", 2, "sequences in a step, on each data-parallel replica"),
        ("seq-length", 256, "the most tokens in a sequence"),
        ("held-out", 8, "sequences at the file's end that are only evaluated, up to a quarter of all"),
        ("lora-rank", 8, "the adapters' rank"),
    ):
        parser.add_argument(f"--{name}", type=ranks.positive, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument("--lr", type=float, default=1e-3)
    args = parser.parse_args()
    if (args.output / "adapter_config.json").exists() != args.resume:
        found = "no adapter to resume" if args.resume else "an adapter. Add --resume, or name another --output"
        parser.error(f"{args.output} holds {found}.")
    return args


def train(model: Any, sequences: list[texts.Sequence], args: argparse.Namespace, seed: float) -> None:
    from megatron.core import distributed, parallel_state
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    config = model.config
    ddp_config = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    ddp = distributed.DistributedDataParallel(config, ddp_config, model)
    settings = OptimizerConfig(lr=args.lr, weight_decay=0.0, bf16=config.bf16, params_dtype=config.params_dtype)
    optimizer = get_megatron_optimizer(settings, [ddp])
    replica, replicas = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    order, waiting = random.Random(seed), []
    for step in range(1, args.steps + 1):
        while len(waiting) < args.batch_size * replicas:
            waiting += order.sample(sequences, len(sequences))
        batch = [waiting.pop(0) for _ in range(args.batch_size * replicas)]
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        loss = texts.summed_loss(ddp, batch[replica::replicas]) / texts.count(batch)
        (loss * replicas).backward()  # DDP takes the replicas' mean
        distributed.finalize_model_grads([ddp])  # it also sums the gradients of the factors that ranks share
        optimizer.step()
        dist.all_reduce(loss := loss.detach(), group=parallel_state.get_data_parallel_group())
        ranks.say(f"step {step}/{args.steps}: loss {loss.item():.4f}")
        if step % SAVE_INTERVAL == 0 or step == args.steps:
            mc2.hf.save_adapter(model, args.output)


def main() -> None:
    args = arguments()
    ranks.launch(args)
    training, held_out = texts.split(args)
    ranks.start(args.model)
    model = mc2.hf.load(args.model, params_dtype=torch.float32 if ranks.device().type == "cpu" else torch.bfloat16)
    if args.resume:
        mc2.hf.load_adapter(model, args.output)
    else:
        mc2.lora.inject(model, rank=args.lora_rank, alpha=2 * args.lora_rank)
    mc2.hf.save_adapter(model, args.output)  # so that a bad --output shows before the work is done

    ranks.say(f"{texts.count(training)} tokens to learn from, and {texts.count(held_out)} held out")
    before = texts.mean_loss(model, held_out)
    ranks.say(f"held-out loss before: {before:.4f}")
    train(model, training, args, seed=round(before, 2) if args.resume else 0)  # a resumed run takes another order
    ranks.say(f"held-out loss after: {texts.mean_loss(model, held_out):.4f}")
    ranks.say(f"the adapter is in {args.output}, for peft.PeftModel.from_pretrained")


if __name__ == "__main__":
    ranks.run(main)
