"""One-shot structured pruning with the multi-task lasso: a plugin for Torch-Pruning."""

import importlib
import sys

import lazy_loader

# The public names are listed in __init__.pyi. They are imported on first use, so that
# `tp-mtlasso --help` does not load torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# A program that has already loaded torch gets the pruner now, so that its first step does not have
# to wait for imports.
if "torch" in sys.modules:
    importlib.import_module("tp_mtlasso.api.pruner")
