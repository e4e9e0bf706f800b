"""Activates mc2 in a child of `mc2 run`, if it comes to import Megatron or MindSpeed. Until then it loads nothing."""

import importlib.machinery
import importlib.util
import os
import sys


class _BeforeMegatron:
    def find_spec(self, name: str, *_: object) -> "importlib.machinery.ModuleSpec | None":
        if not name.startswith(("megatron.", "mindspeed.", "mindspeed_llm", "megatron_adaptor")):
            return None
        sys.meta_path.remove(self)
        if importlib.util.find_spec("mc2") is None:
            sys.stderr.write(f"mc2: nothing is fused under {sys.executable}. Install mc2 there too.\n")
        else:
            importlib.import_module("mc2.patches.activation").activate_unless_started()
        return importlib.util.find_spec(name)  # from the top, since mc2's hooks wait for this very import


def _run_the_next_sitecustomize() -> None:
    """Python runs only the first that it finds."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) and spec.loader:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _BeforeMegatron())
    _run_the_next_sitecustomize()
