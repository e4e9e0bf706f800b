#!/usr/bin/env bash
# Trains a small GPT on mock data with Megatron-LM's unmodified pretrain_gpt.py, on NPUs, GPUs or a laptop's CPU.
#
#   examples/pretrain_gpt.sh ~/Megatron-LM             # stock
#   examples/pretrain_gpt.sh ~/Megatron-LM --use-mc2   # fused; further arguments go to the script too
#
# On accelerators add --bf16: the fused operators take 16-bit floats only.
# Megatron-LM itself needs make, a C++ compiler and: pip install six pybind11 regex triton
# Leave triton out where triton-ascend is installed, which it would overwrite.
set -euo pipefail

megatron=${1:?usage: $0 PATH_TO_MEGATRON_LM [--use-mc2] [more arguments]}
shift
tp=${TP:-2}
export CUDA_DEVICE_MAX_CONNECTIONS=1

# The only change to a usual launch is "-m mc2 run" before the script.
# The --no-* flags are for GPUs without Apex. NPUs and CPUs need none of them.
exec torchrun --standalone --nproc-per-node "${RANKS:-$tp}" -m mc2 run "$megatron/pretrain_gpt.py" \
    --tensor-model-parallel-size "$tp" --sequence-parallel --transformer-impl local --use-flash-attn \
    --num-layers 2 --hidden-size $((256 * tp)) --num-attention-heads $((4 * tp)) \
    --seq-length 128 --max-position-embeddings 128 --micro-batch-size 4 --global-batch-size 8 \
    --train-iters 8 --lr 3e-4 --log-interval 1 --eval-iters 0 --eval-interval 1000 \
    --mock-data --tokenizer-type NullTokenizer --vocab-size 1023 --num-workers 0 \
    --use-cpu-initialization --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion \
    "$@"
