import copy

import pytest
import torch

from tests.stock import noise, residual
from tests.trust.witness import everything_about
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.model.transaction import transaction

X = noise(16, 2, 6, 6)
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
    "fused adam": lambda parameters: torch.optim.Adam(parameters, 0.01, fused=True),
}


def train(edit, teacher, make_optimizer):
    with edit.training(make_optimizer) as optimizer:
        for _ in range(3):
            optimizer.zero_grad()
            (edit.model(X) + teacher(X)).square().mean().backward()
            optimizer.step()


@pytest.mark.parametrize("train_mode", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer_steps_on_the_student_leave_the_teacher_as_it_was(optimizer, train_mode):
    model = residual()
    dense = copy.deepcopy(model)
    with transaction(model) as edit:
        teacher = Teacher.of(Runner(model), "all")
        model.train(train_mode)
        train(edit, teacher, OPTIMIZERS[optimizer])
        assert teacher(X).equal(dense(X))
    assert not model(X).allclose(dense(X), atol=1e-3)


def test_training_that_is_interrupted_is_undone():
    before = everything_about(model := residual())
    with pytest.raises(KeyboardInterrupt), transaction(model) as edit:
        train(edit, Teacher.of(Runner(model), "all"), OPTIMIZERS["sgd"])
        raise KeyboardInterrupt
    assert everything_about(model) == before


def test_the_teacher_holds_no_copy_of_the_weights():
    model, seen = residual(), []
    model.head.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.data_ptr()))
    own = model.head.weight.data_ptr()
    with transaction(model):
        Teacher.of(Runner(model), "all")(X)
    assert seen == [own]
