"""A training script for the ``megatron.training`` that the newest megatron-core wheel ships without any script.

A sample is one document of ``--data-path``, and the next document's first token.
"""

import torch
from megatron.core.datasets import utils
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.enums import ModelType
from megatron.training import get_args, global_vars, pretrain
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args


def datasets(counts, vp_stage=None):
    documents = IndexedDataset(get_args().data_path[0])
    samples = [torch.tensor([*documents[i], documents[i + 1][0]]).long() for i in range(counts[0])]
    return samples, None, None


def mean_loss(losses):
    total, count = losses.float().sum(), torch.tensor(losses.numel(), dtype=torch.int)
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def forward_step(batches, model):
    rows = next(batches)
    return model(rows[:, :-1], None, None, labels=rows[:, 1:]), mean_loss


if __name__ == "__main__":
    utils.compile_helpers = lambda: None  # it runs make, and the wheel has no Makefile
    datasets.is_distributed = True  # every rank reads its own
    config = pretrain_cfg_container_from_args(parse_and_validate_args())
    global_vars.set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
