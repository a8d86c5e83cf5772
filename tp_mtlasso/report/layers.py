"""What a step did to one hidden layer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerReport:
    """One hidden layer. What was not measured, because the layer was not narrowed, is None."""

    name: str  # of the first module that produces it
    width_before: int  # in channels, or in heads for attention
    width_after: int
    homogeneous: bool  # if not, it is selected and refitted but not rescaled
    heads: bool = False
    rank_features: int | None = None  # r_Φ, the largest among its consumers
    rank_targets: int | None = None  # r_Ψ
    bound: int | None = None  # r_Φ·r_Ψ, summed over its consumers
    error: float | None = None  # relative, at the worst of its consumers
    gap: float | None = None  # the relative duality gap of its last lasso
    curve: tuple[tuple[int, float], ...] = ()  # (width, the error expected there) along the way
