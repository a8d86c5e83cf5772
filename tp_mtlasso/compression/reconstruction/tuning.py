"""The tuned constants of the refit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReconstructionTuning:
    """Numbers that trade the refit's quality against time and memory."""

    # The ridge penalties that are tried, in this order, until the cost is under the cap.
    cap_ridges: tuple[float, ...] = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e4)
    # The bisections between the last penalty that failed and the first that passed.
    cap_bisections: int = 2
    # The samples on which the statistics of normalisation layers are measured.
    norm_samples: int = 64
    # The neurons are chosen again if the validated damping is below this share of the initial one.
    rechoose_below_damping: float = 0.1
    # Up to this many input features, moments are so cheap that dropped features are gathered too.
    max_cheap_features: int = 128
    # A layer that loses no inputs is refitted only with more than this many rows for each input
    # feature. With fewer, the fit would only memorise the rows.
    min_rows_per_feature: float = 0.5
    # A layer with more than this many outputs for each input counts as a vocabulary head, whose
    # own regression would take too much memory.
    head_widening: int = 8


TUNING = ReconstructionTuning()
