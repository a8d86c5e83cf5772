"""Any signature and any state go in, and an ordinary model comes out."""

import contextlib
import copy
import inspect
import json
from dataclasses import dataclass

import pytest
import torch
import torch_pruning as tp
from torch import nn, relu

import tp_mtlasso as mtl
from tests.structure.graph.toys import (
    Net,
    conv,
    distance,
    images,
    mlp,
    narrowed,
    plant_twins,
    prune,
    vectors,
    widths,
)


def convolutional():
    first = conv(4, 12, 3, bias=False), nn.BatchNorm2d(12, momentum=1.0), nn.ReLU()
    second = conv(12, 12, 3, bias=False), nn.BatchNorm2d(12, momentum=1.0), nn.ReLU()
    model = nn.Sequential(*first, *second, conv(12, 3))
    model(images(256))
    return model


def hooks(model):
    dicts = (held for m in model.modules() for key, held in vars(m).items() if "_hooks" in key)
    return [dict(held) for held in dicts]


def test_modes_flags_keys_and_hooks_are_as_they_were():
    model = convolutional()
    model[1].eval()
    model[0].weight.requires_grad_(False)
    model[4].bias.requires_grad_(False)
    model[2].register_forward_hook(lambda *_: None)

    def traits():
        flags = {name: p.requires_grad for name, p in model.named_parameters()}
        attributes = [set(vars(module)) for module in model.modules()]
        modes = [module.training for module in model.modules()]
        return flags, attributes, modes, list(model.state_dict()), hooks(model)

    before = traits()
    dense, _ = prune(model, images)
    assert narrowed(dense, model) == {"0", "3"}
    assert traits() == before
    assert all(p.grad is None and p.is_leaf for p in model.parameters())


def test_train_mode_gives_nearly_the_outputs_of_eval_mode():
    model, x = convolutional(), images(256)
    prune(model, images, calibration=x, pruning_ratio=0.7)
    with torch.no_grad():
        evaluated, trained = model.eval()(x), model.train()(x)
    assert (trained - evaluated).norm() < 0.05 * evaluated.norm()


def test_a_new_optimizer_trains_the_slim_model():
    model, x = convolutional(), images(16)
    prune(model, images)
    before = copy.deepcopy(model)
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


def test_tied_weights_stay_tied():
    parts = {"embed": nn.Embedding(9, 6), "up": nn.Linear(6, 8), "down": nn.Linear(8, 6)}
    parts["head"] = nn.Linear(6, 9, bias=False)
    model = Net(lambda n, x: n.head(n.down(relu(n.up(n.embed(x))))), **parts)
    model.head.weight = model.embed.weight
    dense, _ = prune(model, lambda count: torch.randint(9, (count, 5)))
    assert narrowed(dense, model) == {"up"}
    assert model.head.weight is model.embed.weight


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_dtype_is_kept_and_only_its_rounding_is_lost(dtype):
    model = plant_twins(convolutional(), {"0", "3"}).to(dtype)
    dense, _ = prune(model, lambda count: images(count).to(dtype))
    assert widths(model) == {"0": 6, "3": 6, "6": 3}
    assert [t.dtype for t in model.state_dict().values()] == [
        t.dtype for t in dense.state_dict().values()
    ]
    assert distance(model, dense, images(8).to(dtype)) < max(4 * torch.finfo(dtype).eps, 1e-4)


def test_channels_last_is_kept():
    model = convolutional().to(memory_format=torch.channels_last)
    prune(model, images)
    assert model[3].weight.shape == (6, 6, 3, 3)
    assert model[3].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_a_frozen_model_is_pruned_in_any_grad_mode(context):
    model = plant_twins(mlp(), {"0"}).requires_grad_(False)
    with context():
        dense, _ = prune(model, vectors)
    assert widths(model)["0"] == 4
    assert not any(p.requires_grad or p.is_inference() for p in model.parameters())
    assert distance(model, dense, vectors(8)) < 1e-3


def test_a_failure_in_tracing_leaves_no_hook_and_no_mode():
    def fail_in_tracing(_, h):
        if h.requires_grad:
            raise NotImplementedError
        return h

    model = mlp(Net(fail_in_tracing))
    with pytest.raises(NotImplementedError):
        prune(model, vectors)
    assert not any(hooks(model))
    assert all(module.training for module in model.modules())


def test_a_bare_tensor_is_not_unpacked_into_arguments():
    def wiring(n, x, gain=1.0):
        assert gain == 1.0 and x.dim() == 2
        return n.body(x)

    model = Net(wiring, body=mlp())
    dense, _ = prune(model, vectors)  # the example has two rows, as many as there are arguments
    assert narrowed(dense, model) == {"body.0"}


@dataclass
class Scores:
    main: torch.Tensor
    extras: dict


OUTPUTS = {
    "tuple": lambda y, z: (y, None, [z]),
    "dict": lambda y, z: {"y": y, "z": z, "name": "text"},
    "dataclass": lambda y, z: Scores(y, {"z": z}),
}
INPUTS = {
    "positional": lambda count: (vectors(count), torch.randint(9, (count,))),
    "keyword": lambda count: {"ids": torch.randint(9, (count,)), "x": vectors(count), "gain": 2.0},
}


@pytest.mark.parametrize("inputs", INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize("pack", OUTPUTS.values(), ids=OUTPUTS)
def test_several_inputs_and_structured_outputs(pack, inputs):
    def wiring(n, x, ids, gain=1.0):
        h = n.a(torch.cat([gain * x, n.embed(ids)], 1)).tanh()
        return pack(n.y(h), n.z(h))

    heads = {"y": nn.Linear(8, 4), "z": nn.Linear(8, 2)}
    model = plant_twins(Net(wiring, a=nn.Linear(9, 8), embed=nn.Embedding(9, 3), **heads), {"a"})
    dense, _ = prune(model, inputs)
    assert narrowed(dense, model) == {"a"}
    assert distance(model, dense, inputs(8)) < 1e-3


@pytest.mark.parametrize(
    "finish",
    [lambda h, y: (y, h), lambda h, y: (y.softmax(1), h.mean(1)), lambda h, y: y + h[:, :3]],
    ids=["returned", "reduced", "sliced"],
)
def test_no_layer_that_makes_an_output_is_narrowed(finish):
    model = Net(lambda n, x: finish(h := relu(n.a(x)), n.b(h)), a=nn.Linear(6, 8), b=mlp(inputs=8))
    dense, _ = prune(model, vectors)
    assert narrowed(dense, model) == {"b.0"}


def test_round_to_never_rounds_down_to_nothing():
    model = mlp(width=12)
    prune(model, vectors, pruning_ratio=0.9, round_to=8)
    assert widths(model)["0"] == 8


def test_ties_in_global_pruning_remove_no_more_than_was_asked():
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), mlp(nn.Tanh(), inputs=8))
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.1)
    prune(model, vectors, pruning_ratio=0.25, global_pruning=True)
    assert widths(model)["0"] + widths(model)["2.0"] == 12


def pruner_of(model, **keywords):
    return mtl.MultiTaskLassoPruner(
        model, images(2), calibration=images(64), pruning_ratio=0.5, **keywords
    )


def test_torch_prunings_shared_defaults_neither_reach_nor_are_changed():
    stock = inspect.signature(tp.pruner.BasePruner.__init__).parameters
    before = {name: copy.copy(p.default) for name, p in stock.items() if type(p.default) is dict}
    first, second = (pruner_of(convolutional()) for _ in range(2))
    first.step()
    assert first.num_heads is not second.num_heads
    assert before
    assert before == {name: stock[name].default for name in before}


def test_the_history_survives_json_and_replays_exactly():
    model = convolutional()
    fresh = copy.deepcopy(model)
    (pruner := pruner_of(model)).step()
    graph = tp.DependencyGraph().build_dependency(fresh, (images(2),))
    graph.load_pruning_history(json.loads(json.dumps(pruner.pruning_history())))
    fresh.load_state_dict(model.state_dict())
    assert distance(fresh, copy.deepcopy(model), images(4)) == 0


def test_interactive_groups_are_lazy_and_take_indices_as_a_tensor():
    model = plant_twins(convolutional(), {"0", "3"})
    dense = copy.deepcopy(model)
    groups = pruner_of(model).step(interactive=True)
    assert not narrowed(dense, model)
    for group in groups:
        group.prune(torch.tensor([1, 3, 3, 5]))
    assert widths(model) == {"0": 9, "3": 9, "6": 3}
    assert distance(model, dense, images(8)) < 1e-3
