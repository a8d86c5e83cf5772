"""The tuned constants for choosing a layer's neurons and refitting its weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RegressionTuning:
    """The numbers that trade the quality of selection and refitting against time and memory."""

    # Linear algebra (`forms.py`, `moments.py`, `least_squares.py`).
    # Single precision is twice as fast, and is accurate enough once each feature's penalty is at
    # least this fraction of its variance.
    float32_min_penalty: float = 1.5e-3
    # Up to this many features, double precision costs no extra time, so selection always uses it.
    float64_max_features: int = 256
    # This many columns of a wide feature matrix are converted to double precision at a time.
    kernel_chunk_columns: int = 2048
    # Rows are buffered until there are this many, and then added to the Gram matrix together.
    min_buffered_rows: int = 512
    # A selection among more features than samples is reduced to about this many features, by
    # keeping each neuron's leading principal components.
    max_selection_features: int = 4096

    # Selection (`selection.py`, `greedy.py`).
    # The lasso's shortlist aims at this multiple of the requested width.
    shortlist_margin: float = 1.3
    # Above this many features a mild cut skips the shortlist, which would take most of its time.
    mild_cut_max_lasso_features: int = 1024
    # One lasso path yields at most this many shortlists.
    max_lassos: int = 40
    # There are at most this many rounds of swaps between kept and dropped neurons.
    max_swap_rounds: int = 6
    # Swapping stops after a round that gains less than this fraction of the loss.
    min_swap_gain: float = 1e-3
    # This many rows are swept together, so that the large matrix is traversed less often.
    sweep_batch_rows: int = 64

    # The lasso path (`path.py`).
    # More tasks are randomly projected down to this many, since a shortlist needs only the norm of
    # each neuron's weights.
    max_lasso_tasks: int = 128
    # Each lasso on the path stops at this relative duality gap, or after this many Newton steps.
    lasso_gap: float = 3e-3
    max_lasso_steps: int = 8
    # The first λ is this multiple of the one that would be needed if neurons left independently.
    initial_lam_boost: float = 2.5
    # This many values of λ are tried to find one that drops some neurons, but not too many.
    max_lam_tries: int = 5
    # This fraction of the median neuron's size is added to each size before reweighting by it.
    reweighting_offset: float = 0.1

    # Refitting (`refit.py`).
    # The search for the best damping multiplies or divides by this factor, up to the maximum.
    damping_step: float = 5.0
    max_damping: float = 1e3
    # That search uses at most this many outputs, which are enough to choose a single number.
    damping_search_outputs: int = 192
    # At most this many rounds exploit the errors that a following ReLU hides.
    max_relu_rounds: int = 3
    # Both of these searches go on while each step leaves less than this fraction of the loss.
    refit_progress_ratio: float = 0.995

    # Gauss-Newton steps on the in-weights (`in_weights.py`).
    # There are at most this many steps, with this momentum.
    max_in_weight_steps: int = 8
    in_weight_momentum: float = 0.6
    # The inputs' curvature is damped by this much, times the number of inputs per sample.
    input_damping: float = 4.0
    # These are the relative dampings of the neurons' curvature and of the out-weights' refit.
    neuron_damping: float = 1e-2
    output_damping: float = 1e-3
    # The steps go on while each leaves less than this fraction of the held-out loss.
    in_weight_progress_ratio: float = 0.995

    # Low-rank factors (`low_rank.py`).
    # Alternating least squares takes this many rounds.
    alternating_rounds: int = 2
    # In each round, the first factor gets at most this many conjugate-gradient steps.
    conjugate_gradient_steps: int = 3

    # The linear estimate of one feature map from another (`linear_part.py`).
    # It is fitted on at most this many positions.
    linear_part_max_rows: int = 4096
    # A kernel size is used only if there are this many positions for each of its inputs.
    linear_part_rows_per_input: int = 4
    # Its ridge penalty is this fraction of the mean of the Gram matrix's diagonal.
    linear_part_ridge: float = 1e-3


TUNING = RegressionTuning()
