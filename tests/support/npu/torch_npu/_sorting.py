"""The operators that sort an MoE's tokens by a routing map, without padding, from CANN's ops-transformer.

Their index gives the sorted row of each token's first expert, its second, and so on.
"""

import torch

from ._rules import FIRST_910, is_on_cpu, require

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class SortingOperators:
    def _admit_sorting(self, kernel, drop_and_pad, *tensors):
        assert not drop_and_pad, "the fake has no padding"
        require(self.soc != FIRST_910, "the sorting operators came with Atlas A2")
        self.kernels[kernel] += 1
        if self.kernels[kernel] == 1:
            print(f"fake NPU: first {kernel}")  # how a whole job shows that it got here
        tensors = [tensor for tensor in tensors if tensor is not None]
        require(all(tensor.dtype in _DTYPES for tensor in tensors), "dtype")
        require(not any(map(is_on_cpu, tensors)), "the operators have no CPU kernel")
        require(all(tensor.numel() for tensor in tensors), "empty input")

    def npu_moe_token_permute_with_routing_map(
        self, tokens, routing_map, *, probs=None, num_out_tokens=None, drop_and_pad=False
    ):
        self._admit_sorting("permute", drop_and_pad, tokens, probs)
        require(routing_map.dtype in (torch.bool, torch.int8) and len(routing_map) == len(tokens), "routing_map")
        require(max(routing_map.shape) < 16777215, "tokens_num, expert_num")
        require(probs is None or probs.shape == routing_map.shape, "probs")
        top_k, is_set = (num_out_tokens or len(tokens)) // len(tokens), routing_map.bool().t()
        require(top_k < 512 and bool((is_set.sum(0) == top_k).all()), "every token has top-k experts, below 512")
        order = is_set.nonzero()[:, 1]
        sorted_probs = None if probs is None else probs.t()[is_set]
        return tokens[order], sorted_probs, order.argsort(stable=True).int()

    def npu_moe_token_permute_with_routing_map_grad(
        self, grad, probs_grad, sorted_indices, routing_map, experts_num, tokens_num, drop_and_pad
    ):
        self._admit_sorting("permute_grad", drop_and_pad, grad, probs_grad)
        require(probs_grad is None or probs_grad.dtype == grad.dtype, "no mixed precision")
        require(routing_map.shape == (tokens_num, experts_num), "routing_map")
        if probs_grad is not None:
            zeros = probs_grad.new_zeros(experts_num, tokens_num)
            probs_grad = zeros.masked_scatter(routing_map.bool().t(), probs_grad).t().contiguous()
        return _summed(grad, sorted_indices, tokens_num), probs_grad

    def npu_moe_token_unpermute_with_routing_map(self, *args, **options):
        """MindSpeed calls the one below, but without this one it turns --moe-permute-fusion off."""
        return self._npu_moe_token_unpermute_with_routing_map(*args, **options)[0]

    def _npu_moe_token_unpermute_with_routing_map(
        self, rows, sorted_indices, restore_shape, *, probs=None, routing_map=None, drop_and_pad=False
    ):
        assert probs is None, "Megatron applies the probabilities in the experts"
        self._admit_sorting("unpermute", drop_and_pad, rows)
        require(restore_shape[1] == rows.shape[1], "restore_shape")
        require(routing_map is None or len(routing_map) == restore_shape[0], "routing_map")
        unset = (torch.full_like(sorted_indices, -1) for _ in range(2))  # only padding fills these two
        return _summed(rows, sorted_indices, restore_shape[0]), *unset, None

    def npu_moe_token_unpermute_with_routing_map_grad(
        self, grad, out_index, permuted_token_id, routing_map, permuted_tokens, probs, drop_and_pad, restore_shape
    ):
        self._admit_sorting("unpermute_grad", drop_and_pad, grad)
        require(out_index.dtype == torch.int32 and bool((out_index >= 0).all()), "out_index")
        return grad[out_index.argsort() // (len(out_index) // len(grad))], None


def _summed(rows, sorted_indices, tokens):
    require(sorted_indices.dtype == torch.int32 and sorted_indices.shape == (len(rows),), "sorted_indices")
    require(len(rows) % tokens == 0 and len(rows) // tokens <= 512, "top-k")
    return rows[sorted_indices.long()].view(tokens, -1, rows.shape[1]).float().sum(1).to(rows.dtype)
