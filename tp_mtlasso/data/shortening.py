"""Shortening the probe's token sequences, so that experiments on the model are cheap."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.model.calling import Runner, result_or_error
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils.trees import map_tensors, tensors

Route = list[nn.Module]  # These are the modules that a forward pass calls, in order.


@contextmanager
def recording_calls(model: nn.Module) -> Iterator[Route]:
    """Yield a list that records, in order, each module of `model` that is called in the block.

    Any change that the block makes to the model is undone at its end.
    """
    route: Route = []
    with tentatively(model):
        for module in model.modules():
            module.register_forward_pre_hook(lambda called, _: route.append(called))
        yield route


def shorten_sequences(run: Runner, probe: Any, route: Route, padding: Padding) -> Any:
    """Return `probe` with its long token sequences cut to a few dozen tokens, where that is safe.

    The start of each sequence is kept, or its end if the padding is on the left. `probe` itself is
    returned if it holds no long sequences of token ids, or if the model fails on the short ones or
    calls other modules for them.

    Args:
        probe: The batch of a few samples that is used for experiments.
        route: The modules that the model calls for the full-length probe, in order.
    """
    ids = tensors(probe)[0]
    if ids.is_floating_point() or ids.dim() != 2 or ids.shape[1] < 2 * TUNING.probe_tokens:
        return probe
    is_left_padded = any(not is_real[:, 0].all() for _, is_real in padding.real_positions(probe))
    window = slice(-TUNING.probe_tokens, None) if is_left_padded else slice(TUNING.probe_tokens)
    short = map_tensors(lambda t: t[:, window].clone() if t.shape[:2] == ids.shape else t, probe)

    def takes_the_route() -> bool:
        with recording_calls(run.model) as short_route:
            run_and_check(run, short)
        return short_route == route

    return short if result_or_error(takes_the_route) is True else probe
