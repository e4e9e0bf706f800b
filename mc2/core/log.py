"""Messages to the user. They go to standard error whatever the job's own logging does."""

import functools
import logging
import os

import torch.distributed as dist

logger = logging.getLogger("mc2")
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("mc2: %(message)s"))
logger.addHandler(_handler)
logger.setLevel(logging.INFO)
logger.propagate = False


def global_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


@functools.cache
def say_once(message: str, level: int = logging.INFO) -> None:
    if global_rank() == 0:
        logger.log(level, "%s", message)


def warn_once(message: str) -> None:
    say_once(message, logging.WARNING)
