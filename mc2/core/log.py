"""Messages to the user. They go to standard error whatever the job's own logging does."""

import functools
import logging
import os
import sys

import torch.distributed as dist

logger = logging.getLogger("mc2")
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("mc2: %(message)s"))
logger.addHandler(_handler)
logger.setLevel(logging.INFO)
logger.propagate = False


def global_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def leads_its_stage() -> bool:
    """Whether this is the first rank of a pipeline stage, whose layers rank 0 may never see."""
    try:
        state = sys.modules["megatron.core.parallel_state"]
        return state.get_tensor_and_data_parallel_group(with_context_parallel=True).rank() == 0
    except (KeyError, AssertionError):  # the job has made its groups itself
        return global_rank() == 0


@functools.cache
def say_once(message: str, level: int = logging.INFO, each_stage: bool = False) -> None:
    if leads_its_stage() if each_stage else global_rank() == 0:
        logger.log(level, "%s", message)


def warn_once(message: str, each_stage: bool = False) -> None:
    say_once(message, logging.WARNING, each_stage)
