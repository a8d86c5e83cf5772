"""Registration of this package's classes in Torch-Pruning's namespaces."""

import torch_pruning as tp

from tp_mtlasso.api.importance import MultiTaskLassoImportance
from tp_mtlasso.api.pruner import MultiTaskLassoPruner


def register() -> None:
    """Add `tp.importance.MultiTaskLassoImportance` and `tp.pruner.MultiTaskLassoPruner`.

    A script that picks classes by name then finds them. Importing this package does not register
    them, and calling this function again does no harm.

    Example:
        >>> mtl.register()
        >>> criterion = getattr(tp.importance, "MultiTaskLassoImportance")
    """
    for module, cls in (
        (tp.importance, MultiTaskLassoImportance),
        (tp.pruner, MultiTaskLassoPruner),
    ):
        setattr(module, cls.__name__, cls)
        if cls.__name__ not in (listed := getattr(module, "__all__", [])):
            listed.append(cls.__name__)
