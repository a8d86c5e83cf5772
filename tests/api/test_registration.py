import pytest
import torch_pruning as tp

import tp_mtlasso as mtl


@pytest.fixture(autouse=True)
def unregistered_afterwards(monkeypatch):
    monkeypatch.setattr(tp.importance, "__all__", list(tp.importance.__all__))
    yield
    vars(tp.importance).pop("MultiTaskLassoImportance", None)
    vars(tp.pruner).pop("MultiTaskLassoPruner", None)


def test_registering_is_explicit_and_can_be_repeated():
    assert not hasattr(tp.importance, "MultiTaskLassoImportance")
    assert not hasattr(tp.pruner, "MultiTaskLassoPruner")
    mtl.register()
    mtl.register()
    assert tp.importance.MultiTaskLassoImportance is mtl.MultiTaskLassoImportance
    assert tp.pruner.MultiTaskLassoPruner is mtl.MultiTaskLassoPruner
    assert tp.importance.__all__.count("MultiTaskLassoImportance") == 1
