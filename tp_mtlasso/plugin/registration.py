"""Making this package's classes visible where scripts look for Torch-Pruning's."""

import torch_pruning as tp

from tp_mtlasso.plugin.importance import MultiTaskLassoImportance
from tp_mtlasso.plugin.pruner import MultiTaskLassoPruner


def register() -> None:
    """Add `tp.importance.MultiTaskLassoImportance` and `tp.pruner.MultiTaskLassoPruner`.

    A script that picks by name, as in `getattr(tp.importance, name)`, then finds them. Importing
    this package does not do it, and calling it again does no harm.
    """
    for module, ours in (
        (tp.importance, MultiTaskLassoImportance),
        (tp.pruner, MultiTaskLassoPruner),
    ):
        setattr(module, ours.__name__, ours)
        if ours.__name__ not in (listed := getattr(module, "__all__", [])):
            listed.append(ours.__name__)
