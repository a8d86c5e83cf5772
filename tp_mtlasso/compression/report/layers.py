"""What a step did to one hidden layer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerReport:
    """What a pruning step did to one hidden layer (a group of neurons that is cut together).

    The layer's consumers are the linear or convolutional layers that read it. A field is None if it
    was not measured, as when the layer was not narrowed.

    Attributes:
        name: The name of the first module that produces the layer.
        width_before: The width before the step, in channels, or in heads if `heads` is true.
        width_after: The width after the step. It is 0 if the layer's block was removed.
        homogeneous: Whether the layer can be rescaled without changing the model's outputs, as with
            ReLU. If not, it is narrowed and refitted but not rescaled.
        heads: Whether the layer's neurons are attention heads.
        rank_features: The rank of the layer's activations (the paper's r_Φ), the largest among its
            consumers.
        rank_targets: The rank of what its consumers compute from them (the paper's r_Ψ).
        bound: The paper's bound on the width that an exact fit needs, r_Φ·r_Ψ, summed over the
            consumers.
        error: The relative error of the refit at the worst consumer.
        gap: The relative duality gap of the layer's last lasso. Near zero, the solver converged.
        curve: Pairs of a width and the layer's relative error expected at that width, in ascending
            order of width. It is empty if none was measured.
    """

    name: str
    width_before: int
    width_after: int
    homogeneous: bool
    heads: bool = False
    rank_features: int | None = None
    rank_targets: int | None = None
    bound: int | None = None
    error: float | None = None
    gap: float | None = None
    curve: tuple[tuple[int, float], ...] = ()
