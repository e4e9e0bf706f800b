"""A LoRA job's checkpoint from before mc2 adapted grouped experts, on the fake of Megatron-LM."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support import fake_training, models, moe
from tests.support.pool import Pool, close_pools

pytestmark = pytest.mark.megatron
OPTIONS = moe.OPTIONS | {"moe_shared_expert_intermediate_size": 16}
JOB = """--use-mc2 --mc2-lora-rank 2 --num-layers 1 --hidden-size 32 --ffn-hidden-size 16 --num-attention-heads 8
--padded-vocab-size 128 --max-position-embeddings 64 --position-embedding-type rope --normalization RMSNorm
--disable-bias-linear --hidden-dropout 0 --attention-dropout 0 --moe-grouped-gemm --tensor-model-parallel-size 1"""


def run(*flags, early=False):
    """The losses, and whether any expert has an adapter. An early job skips the experts, and records nothing."""
    from megatron.core.models.gpt import gpt_layer_specs

    spec = gpt_layer_specs.get_gpt_layer_local_spec(moe.OPTIONS["num_moe_experts"])
    moe.use_kind(spec.submodules.mlp, "grouped")
    config, trainer, generate = models.config, models.Trainer, fake_training.generate_state_dict

    def generate_state_dict(args, *rest):
        if early:
            vars(args).pop("mc2_trained_alpha", None)
        return generate(args, *rest)

    def trainer_in_fp32(model, **options):
        moe.layer_of(model).experts.config = SimpleNamespace(**vars(model.config) | {"bf16": True})  # 0.16 asserts it
        return trainer(model, **options)

    with (
        mock.patch.object(models, "Trainer", trainer_in_fp32),
        mock.patch.object(fake_training, "_SWITCHES", f"{fake_training._SWITCHES} moe-grouped-gemm"),
        mock.patch.object(fake_training, "generate_state_dict", generate_state_dict),
        mock.patch.object(models, "config", lambda **fields: config(**fields | OPTIONS)),
        mock.patch.object(gpt_layer_specs, "get_gpt_layer_local_spec", lambda **_: spec),
    ):
        job = fake_training.run(JOB, *flags, "--no-mc2-grouped-experts" * early)
    return job.losses, any(".experts." in name and "lora" in name for name, _ in job.model.named_parameters())


def resume_twice(folder):
    for kind in ("torch", "torch_dist"):
        early, later, attention = (f"{folder}/{kind}-{name}" for name in ("early", "later", "attention"))
        job = f"--ckpt-format {kind} --train-iters 6"
        whole, _ = run(job, "--save", early, early=True)
        fake_training.rewind(early, 2)
        assert run(job, "--load", early, "--save", later) == (pytest.approx(whole[2:], abs=1e-6), False)
        fake_training.rewind(later, 4)
        assert run(job, "--load", later) == (pytest.approx(whole[4:], abs=1e-6), False)

        run(job, "--train-iters 2 --mc2-lora-targets linear_qkv --save", attention)
        with pytest.raises((ValueError, RuntimeError), match="adapt different layers"):
            run(job, "--load", attention)
    assert run("--train-iters 1 --load", f"{folder}/empty")[1]


def test_it_resumes_without_a_flag_and_so_do_the_checkpoints_that_follow(tmp_path):
    close_pools()
    pool = Pool(1, cpu_only=True)  # its own, since the flags' hooks stay for good
    try:
        pool.run(resume_twice, folder=tmp_path)
    finally:
        pool.close()
