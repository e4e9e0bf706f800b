"""Which of the parser's flags may stand beside --mc2-hf-model. The groups' titles are the real parsers'."""

import argparse

import pytest

from mc2.hf.checkpoint import Checkpoint
from mc2.patches.finetune import hf as hf_job
from tests.support import hf_models

pytestmark = hf_models.needs_hf

GROUPS = {
    "network size": "hidden-size openai-gelu make-vocab-size-divisible-by next-years-option",
    "transformer configuration": "moe-router-force-biased moe-permute-fusion recompute-num-layers",
    "moe": "moe-aux-loss-coeff",
    "module_feature": "scale-emb post-norm output-layer-slice-num",
    "fusion attention": "pre-tockens next-tockens sparse-mode",
    "moe_router": "num-zero-experts topk-softmax-in-fp32",
    None: "swiglu-limit seq-length tensor-model-parallel-size",
    "my script": "my-option",
}


def supplied(base, words):
    parser = argparse.ArgumentParser()
    for title, names in GROUPS.items():
        group = parser.add_argument_group(title)
        for name in names.split():
            group.add_argument(f"--{name}", type=int, default=1)
    parser.add_argument_group("mla").add_argument("--several", action="append")
    args = parser.parse_args(words := f"--seq-length 64 {words}".split())
    args.tokenizer_type = None
    hf_job.supply(parser, lambda into: parser.parse_args(words, into), args, Checkpoint(base))
    return args


@pytest.mark.parametrize(
    "flag",
    "openai-gelu next-years-option moe-router-force-biased scale-emb post-norm pre-tockens next-tockens "  # noqa: SIM905
    "num-zero-experts swiglu-limit several".split(),
)
def test_a_flag_about_the_network_is_refused_unless_it_is_understood(flag, bases):
    with pytest.raises(ValueError, match=f"--{flag} (may make .* another model|sets)"):
        supplied(bases["llama"], f"--{flag} 8")


def test_flags_that_keep_the_model_pass_and_so_do_defaults(bases):
    flags = "moe-permute-fusion recompute-num-layers moe-aux-loss-coeff output-layer-slice-num pre-tockens sparse-mode"
    flags += " topk-softmax-in-fp32 my-option make-vocab-size-divisible-by"
    args = supplied(bases["llama"], " ".join(f"--{flag} 64" for flag in flags.split()) + " --next-years-option 1")
    assert (args.hidden_size, args.padded_vocab_size, args.my_option) == (32, 128, 64)
