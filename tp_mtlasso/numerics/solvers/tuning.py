"""The tuned constants of the lasso solvers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SolverTuning:
    """The numbers that trade the solvers' robustness against their running time."""

    # Newton's method (`newton.py`).
    # A step may add this many neurons to the support, or twice the support's size if that is more.
    entering_neurons: int = 64
    # The damping that is added to the unit diagonal of the scaled Hessian at the first step.
    initial_damping: float = 1e-3
    # The solver gives up when even this much damping finds no lower objective.
    max_damping: float = 1e4
    # Near rounding level, the solver stops if this many steps have not halved the duality gap.
    stall_patience: int = 10

    # The bound-constrained subproblem of a Newton step (`quadratic.py`).
    # After this many guesses of the active set, the step is tried again with more damping.
    max_pivots: int = 12
    # Projected gradients are tried from this many unknowns. Below it, a factorisation costs less
    # than the Python overhead of their steps.
    projected_gradient_min_size: int = 256
    # They stop when the projected gradient has fallen to this fraction of its initial norm.
    projected_gradient_rtol: float = 1e-3

    # Working sets, for problems with very many features (`samples.py`).
    # A working set has twice as many neurons as the support, plus this many.
    working_set_margin: int = 128
    # An early round only reduces the duality gap to this fraction of what it was, which is enough
    # to see which neurons the working set lacks.
    working_set_gap_reduction: float = 0.03

    # The interior-point method (`interior.py`).
    # A step goes at most this fraction of the way to the boundary, so that η stays positive.
    fraction_to_boundary: float = 0.99
    # A row of the Hessian that is this small relative to the barrier term is not factorised.
    weak_row_ratio: float = 0.1

    # The CVXPY reference (`reference.py`).
    # At most this many ridge refits refine the weights that CVXPY returns.
    max_polish_steps: int = 50


TUNING = SolverTuning()
