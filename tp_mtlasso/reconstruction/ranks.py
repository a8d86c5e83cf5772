"""The ranks of Theorem 11, for the report."""

from tp_mtlasso.graph.layer import HiddenLayer, Port
from tp_mtlasso.reconstruction.fitting import columns_of
from tp_mtlasso.regression.least_squares import Regression
from tp_mtlasso.regression.rank import ranks


class Ranks:
    """r_Φ and r_Ψ at each consumer of each hidden layer, taken the first time that it is seen."""

    def __init__(self, rtol: float) -> None:
        self._rtol = rtol
        self._found: dict[str, dict[str, tuple[int, int]]] = {}

    def note(self, layer: HiddenLayer, port: Port, regression: Regression) -> None:
        found = self._found.setdefault(layer.name, {})
        if port.name not in found:
            features, targets = ranks(regression, columns_of(port, regression), self._rtol)
            # Posed as a pointwise layer, its taps count as uncorrelated.
            groups, _, outputs = regression.prior.shape
            taps = regression.taps
            found[port.name] = taps * features, min(taps * targets, groups * outputs // taps)

    def knows(self, layer: HiddenLayer, port: Port) -> bool:
        return port.name in self._found.get(layer.name, ())

    def of(self, name: str) -> tuple[int, int, int] | tuple[None, None, None]:
        """The largest r_Φ and r_Ψ among the layer's consumers, and the sum of their products."""
        if not (pairs := self._found.get(name, {}).values()):
            return None, None, None
        return max(f for f, _ in pairs), max(t for _, t in pairs), sum(f * t for f, t in pairs)
