"""What the pools' fork server imports once, on a machine with no accelerator."""

import gc
import importlib
import warnings

from mc2.patches.device import adapt_megatron_to

adapt_megatron_to("cpu")
warnings.simplefilter("ignore")
for name in ("megatron.core.models.gpt", "megatron.core.optimizer", "tests.support.pool"):
    importlib.import_module(name)
gc.freeze()  # or every collection in a rank would walk, and copy, all of torch
