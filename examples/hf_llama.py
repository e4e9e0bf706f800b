"""A Hugging Face Llama with tensor and sequence parallelism on the fused path, and peft's LoRA. No Megatron.

torchrun --standalone --nproc-per-node 3 examples/hf_llama.py --model HuggingFaceTB/SmolLM2-135M

The number of ranks must divide the model's key-value heads, its MLP width and its vocabulary.
"""

import argparse
import os
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, parallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import mc2
from mc2.styles import ColwiseParallel, RowwiseParallel, SharedColwiseParallel


def parallelize(llama, mesh):
    """Shard a LlamaForCausalLM in place, after peft has added any adapters. Every rank then takes the same batch."""
    if llama.config.num_key_value_heads % mesh.size():
        raise ValueError(f"{mesh.size()} ranks cannot split {llama.config.num_key_value_heads} key-value heads.")
    # The hidden states stay DTensors, whose shape is the whole sequence's. Attention, the rotary embedding and the
    # mask read the length from that shape, and the mesh need not divide it.
    sequence = Shard(1)
    to_sequence = {"output_layouts": sequence, "use_local_output": False}
    plan = {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=Replicate(), **to_sequence),
        "model.layers.*.input_layernorm": parallel.SequenceParallel(),
        "model.layers.*.self_attn": SharedColwiseParallel("q_proj", "k_proj", "v_proj", input_layouts=sequence),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(**to_sequence),
        "model.layers.*.post_attention_layernorm": parallel.SequenceParallel(),
        "model.layers.*.mlp": SharedColwiseParallel("gate_proj", "up_proj", input_layouts=sequence),
        "model.layers.*.mlp.down_proj": RowwiseParallel(**to_sequence),
        "model.norm": parallel.SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=sequence, output_layouts=Replicate()),
    }
    tied = llama.lm_head.weight is llama.model.embed_tokens.weight
    trains = {name: parameter.requires_grad for name, parameter in llama.named_parameters()}
    parallel.parallelize_module(llama, mesh, plan)
    # Every style makes new parameters, which unties them, and some of PyTorch's unfreeze them.
    if tied:
        getattr(llama.lm_head, "base_layer", llama.lm_head).weight = llama.model.embed_tokens.weight
    for name, parameter in llama.named_parameters():
        parameter.requires_grad_(trains[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="a UTF-8 file to train on")
    parser.add_argument("--seq-length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--output", help="a folder for the adapter, in peft's format")
    args = parser.parse_args()

    device_type = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
    mesh = init_device_mesh(device_type, (int(os.environ["WORLD_SIZE"]),))
    dtype = torch.float32 if device_type == "cpu" else torch.bfloat16
    llama = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device_type)
    model = peft.get_peft_model(llama, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    parallelize(llama, mesh)
    model.train()

    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8-sig"), return_tensors="pt").input_ids
    batches = [batch for batch in tokens.to(device_type).split(args.seq_length, 1) if batch.shape[1] > 1]
    if not batches:
        parser.error(f"{args.text} has fewer than two tokens")
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)
    for step in range(args.steps):
        batch = batches[step % len(batches)]
        optimizer.zero_grad()
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}")

    if args.output:
        whole = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True)
        state = get_model_state_dict(model, options=whole)
        if dist.get_rank() == 0:
            model.save_pretrained(args.output, state_dict=state)
    if dist.get_rank() == 0:
        print(mc2.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
