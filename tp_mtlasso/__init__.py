"""One-shot structured pruning with the multi-task lasso: a plugin for Torch-Pruning."""

import importlib
import sys

import lazy_loader

# The names are in __init__.pyi. They load on first use, so that `tp-mtlasso --help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if "torch" in sys.modules:  # a program, whose first step should not wait for imports
    importlib.import_module("tp_mtlasso.plugin.pruner")
