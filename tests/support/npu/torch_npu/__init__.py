"""A torch_npu that plays Ascend NPUs on the CPU, with gloo for HCCL, and refuses what the real one refuses.

With its parent folder on PYTHONPATH, whole programs run on it, MindSpeed among them. It imports neither mc2 nor
MindSpeed. FAKE_NPU_SOC sets the SoC version, which is an Atlas A2's by default, and FAKE_NPU_FAULT makes the
fused operators wrong. tests/support/fake_npu.py imports it under another name, and then it changes nothing.
"""

if __name__ == "torch_npu":
    import os

    import torch

    from . import _fused, _hccl, _placeholders, npu
    from ._operators import *  # noqa: F403

    __version__ = "2.7.1"
    unsupported_dtype = []

    fake = _fused.FakeTorchNpu(npu.get_soc_version(), os.environ.get("FAKE_NPU_FAULT"))
    npu_all_gather_base_mm = fake.npu_all_gather_base_mm
    npu_mm_reduce_scatter_base = fake.npu_mm_reduce_scatter_base
    npu_mm_all_reduce_base = fake.npu_mm_all_reduce_base
    npu_alltoallv_gmm, npu_gmm_alltoallv = fake.npu_alltoallv_gmm, fake.npu_gmm_alltoallv
    npu_grouped_matmul = fake.npu_grouped_matmul
    npu_dynamic_quant, npu_quant_matmul = fake.npu_dynamic_quant, fake.npu_quant_matmul
    npu_all_gather_quant_mm = fake.npu_all_gather_quant_mm
    npu_quant_mm_reduce_scatter = fake.npu_quant_mm_reduce_scatter
    npu_fusion_attention = fake.npu_fusion_attention
    torch.nn.functional.scaled_dot_product_attention = fake.scaled_dot_product_attention
    globals().update({name: getattr(fake, name) for name in dir(type(fake)) if "npu_moe_token_" in name})
    npu.utils = fake.npu.utils

    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    _placeholders.install()

    from . import _C, _device, _extensions, profiler, utils  # noqa: F401

    torch.distributed.ProcessGroup._get_backend = fake.get_backend(torch.distributed.ProcessGroup._get_backend)
    _hccl.install(fake.soc)
    _extensions.install()
    _device.install()
