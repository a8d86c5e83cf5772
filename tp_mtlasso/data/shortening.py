"""A shorter probe for the trials, since a few dozen tokens show a fault as well as thousands."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from tp_mtlasso.model.calling import Runner, result_or_error
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils.trees import map_tensors, tensors

_TOKENS = 48

Route = list[nn.Module]


@contextmanager
def following(model: nn.Module) -> Iterator[Route]:
    """The modules that are called inside, in order. Whatever they do to the model is undone."""
    route: Route = []
    with tentatively(model):
        for module in model.modules():
            module.register_forward_pre_hook(lambda called, _: route.append(called))
        yield route


def shortened(run: Runner, probe: Any, route: Route, padding: Padding) -> Any:
    """The start of long sequences of tokens, if it takes the same `route`; or else `probe`."""
    ids = tensors(probe)[0]
    if ids.is_floating_point() or ids.dim() != 2 or ids.shape[1] < 2 * _TOKENS:
        return probe
    padded_left = any(not real[:, 0].all() for _, real in padding.real(probe))
    window = slice(-_TOKENS, None) if padded_left else slice(_TOKENS)
    short = map_tensors(lambda t: t[:, window].clone() if t.shape[:2] == ids.shape else t, probe)

    def takes_the_route() -> bool:
        with following(run.model) as taken:
            checked_run(run, short)
        return taken == route

    return short if result_or_error(takes_the_route) is True else probe
