"""One-shot structured pruning with the multi-task lasso: a plugin for Torch-Pruning."""

import lazy_loader

# The names are in __init__.pyi. They load on first use, so that `tp-mtlasso --help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
