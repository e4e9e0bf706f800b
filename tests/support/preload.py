"""What the pools' fork server imports once, on a machine with no accelerator."""

import contextlib
import gc
import importlib
import warnings

from mc2.patches.device import adapt_megatron_to

gc.set_threshold(20_000)
adapt_megatron_to("cpu")
warnings.simplefilter("ignore")
for name in ("megatron.core.models.gpt", "megatron.core.optimizer", "tests.support.pool"):
    importlib.import_module(name)
with contextlib.suppress(ImportError):  # without the hf extra, its tests are skipped
    importlib.import_module("peft")
gc.freeze()  # or every collection in a rank would walk, and copy, all of torch
