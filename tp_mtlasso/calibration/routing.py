"""Find the experts of a mixture that receive too few tokens to be refitted."""

from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.structure.graph.adapters import adapter_of
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.graph.structure import Structure

# An expert is pruned only if it gets this many tokens, both in total and for each of its neurons.
_MIN_TOKENS = 32
_MIN_TOKENS_PER_NEURON = 0.25


def find_rarely_used_experts(
    run: Runner, structure: Structure, samples: Samples, processes: Processes
) -> dict[str, str]:
    """Return the experts' hidden layers that too few tokens reach, as a skip reason for each name.

    Tokens are counted by running the model on the fitted samples of all processes.
    """
    routed = {module for module, site in structure.sites.items() if site.routed}
    layers = [x for x in structure.layers if all(port.module in routed for port in x.consumers)]
    rows: Counter[str] = Counter()

    def count_tokens(layer: HiddenLayer, module: nn.Module, _: Any, y: Tensor) -> None:
        rows[layer.name] += adapter_of(module).positions(module, y).numel()

    with tentatively(run.model):
        for layer in layers:
            layer.consumers[0].module.register_forward_hook(partial(count_tokens, layer))
        for batch in samples.fit if layers else ():
            run_and_check(run, batch)
    rows = processes.sum(rows)
    return {
        layer.name: f"only {rows[layer.name]} tokens were routed to it, too few to fit it on"
        for layer in layers
        if rows[layer.name] < max(_MIN_TOKENS, _MIN_TOKENS_PER_NEURON * layer.width)
    }
