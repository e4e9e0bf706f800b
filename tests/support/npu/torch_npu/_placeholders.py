"""Modules that MindSpeed imports and these runs never compute with."""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

NAMES = ("torchair", "acl", "torch_npu._C", "torch_npu.utils", "torch_npu.npu._recovery")


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if any(name == known or name.startswith(known + ".") for known in NAMES):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock(name=name)

        module.__getattr__ = attribute
        module.get_cann_version = lambda *args: "8.3.RC1"


def install():
    sys.meta_path.append(_Finder())
