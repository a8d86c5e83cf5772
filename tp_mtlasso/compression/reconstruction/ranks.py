"""The numerical ranks in the paper's width bound (Theorem 11), collected for the report."""

from tp_mtlasso.compression.reconstruction.fitting import columns_of
from tp_mtlasso.numerics.regression.least_squares import Regression
from tp_mtlasso.numerics.regression.rank import measure_ranks
from tp_mtlasso.structure.graph.layer import HiddenLayer, Port


class Ranks:
    """A record of the ranks of each hidden layer's activations (r_Φ) and outputs (r_Ψ).

    They are measured once for each module that reads the layer, with the relative tolerance `rtol`.
    """

    def __init__(self, rtol: float) -> None:
        self._rtol = rtol
        self._by_layer: dict[str, dict[str, tuple[int, int]]] = {}

    def record(self, layer: HiddenLayer, port: Port, regression: Regression) -> None:
        """Measure and store the ranks of `layer` at the consumer `port`, unless they are known."""
        by_consumer = self._by_layer.setdefault(layer.name, {})
        if port.name not in by_consumer:
            features, targets = measure_ranks(regression, columns_of(port, regression), self._rtol)
            # A convolution that is treated as a pointwise layer counts its taps as uncorrelated.
            groups, _, outputs = regression.prior.shape
            taps = regression.taps
            by_consumer[port.name] = taps * features, min(taps * targets, groups * outputs // taps)

    def is_recorded(self, layer: HiddenLayer, port: Port) -> bool:
        """Return whether the ranks of `layer` at the consumer `port` have been recorded."""
        return port.name in self._by_layer.get(layer.name, ())

    def of(self, name: str) -> tuple[int, int, int] | tuple[None, None, None]:
        """Return the largest r_Φ, the largest r_Ψ and the width bound of the hidden layer `name`.

        The bound is the sum of r_Φ·r_Ψ over the layer's consumers. All three are None if nothing
        was recorded.
        """
        if not (pairs := self._by_layer.get(name, {}).values()):
            return None, None, None
        return max(f for f, _ in pairs), max(t for _, t in pairs), sum(f * t for f, t in pairs)
