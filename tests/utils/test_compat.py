"""Each fails if a new release of torch or Torch-Pruning changes a private name that we use."""

import pytest
import torch
import torch_pruning as tp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tp_mtlasso.utils import compat


def test_the_base_classes_cover_their_layers():
    assert isinstance(nn.SyncBatchNorm(2), compat.BatchNorm)
    assert isinstance(nn.InstanceNorm2d(2), compat.InstanceNorm)
    assert issubclass(compat.BatchNorm, compat.ChannelNorm)
    assert issubclass(compat.InstanceNorm, compat.ChannelNorm)
    assert isinstance(nn.ConvTranspose3d(1, 1, 1), compat.Convolution)


def test_a_dispatch_mode_sees_operators():
    class Seeing(compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, x = [], torch.ones(2)
    with Seeing():
        x.relu()
    assert seen == [torch.ops.aten.relu.default]
    # Older releases lack this hook, which only spares the import of the compiler.
    assert hasattr(TorchDispatchMode, "_should_skip_dynamo") or torch.__version__ < "2.13"


def test_the_graph_names_links_and_records():
    class Linking(compat.DependencyGraph):
        def link(self, nodes, stock):
            linked.extend(nodes)
            stock(nodes)

    model, linked, history = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), [], []
    graph = Linking().build_dependency(model, (torch.ones(1, 2),))
    assert graph.name_of(model[1]) == "1"
    assert model[0] in linked
    assert issubclass(compat.OutputOperation, nn.Module)
    compat.share_history(graph, history)
    graph.get_pruning_group(model[0], tp.prune_linear_out_channels, [1]).prune()
    assert history == [["0", True, [1]]]


def test_autograd_tells_shapes_and_arguments():
    grad_fn = torch.ones(2, 5, requires_grad=True).split([2, 3], 1)[0].grad_fn
    assert compat.output_shapes(grad_fn) == [(2, 2), (2, 3)]
    assert compat.saved_argument(grad_fn, "dim") == 1


def test_operators_tell_of_their_arguments():
    assert compat.takes_generator(torch.ops.aten.rand)
    assert not compat.takes_generator(torch.ops.aten.native_dropout)
    assert compat.arguments_of(torch.ops.aten.native_dropout.default, (0, 0.5), {})["p"] == 0.5


def test_tensors_tell_of_their_memory():
    x = torch.ones(4)
    before = compat.version(x)
    x[:2].zero_()
    assert compat.version(x) > before
    assert compat.view_base(x[:2]) is x
    assert compat.has_storage(x) and not compat.has_storage(x.to_sparse())


def test_layers_tell_of_their_padding_weights_and_buffers():
    convolution = nn.Conv2d(1, 1, (4, 3), padding="same")
    assert [compat.padding_of(convolution, axis) for axis in (0, 1)] == [(1, 2), (1, 1)]
    recurrent = nn.GRU(2, 2)
    assert compat.flat_weights(recurrent)[0] is recurrent.weight_ih_l0
    recurrent.register_buffer("cache", torch.ones(1), persistent=False)
    assert compat.non_persistent_buffers(recurrent) == {"cache"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_both_ways_of_compiling_are_seen():
    model = nn.Linear(2, 2)
    wrapped = torch.compile(model, backend="eager")
    assert compat.unwrap_compiled(wrapped) is model
    assert compat.is_compiled(wrapped) and not compat.is_compiled(model)
    model.compile(backend="eager")
    assert compat.is_compiled(model)


def test_operations_are_numbered_as_they_run():
    x = torch.ones(1, requires_grad=True)
    first, second = x.exp(), x.sin()
    assert compat.sequence_number(first.grad_fn) < compat.sequence_number(second.grad_fn)
