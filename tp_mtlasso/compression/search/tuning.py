"""The tuned constants of the search, including its switches on the model's family."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class SearchTuning:
    """Numbers that trade the quality of the chosen widths against the time of the search."""

    # --- Switches on the model's family ---
    # A rival plan is refitted only if this share of its predicted error is at most the favourite's.
    rival_margin: float = 0.9
    # The margin where most layers are convolutions, whose errors add up much as predicted.
    rival_margin_convolutional: float = 0.98
    # Whether a plan that factorises or removes layers other than convolutions, or narrows the
    # residual stream, always has to beat the channel-only plan. In a transformer those errors
    # compound far beyond their sum: DINOv2 lost eight points to a plan that looked clearly better.
    distrust_transformer_cuts: bool = True
    # Whether the trial removal of a convolutional block keeps what is linear in the block's input.
    # Later layers restore most of that, and keeping only the mean overstated the loss up to 4×.
    keep_linear_part_of_convolutions: bool = True
    # A convolution with more input features (taps × channels) is estimated as if its taps were
    # uncorrelated, since the full moments are too expensive for an estimate.
    max_exact_features: int = 1024
    # A trial cut keeps at least this share of a residual stream. The usual half would ruin it.
    stream_trial_share: float = 7 / 8
    # A model that scores every token makes trials expensive, so each runs on this many tokens, and
    # repeated layers share at most `max_trial_groups_for_tokens` trials.
    trial_tokens: int = 512
    max_trial_groups_for_tokens: int = 3

    # A deep cut chooses its neurons from a pool of those that lasted longest in the dense model.
    # The pool has this multiple of the width, and at least the second number.
    pool_multiple: int = 2
    min_pool: int = 512

    # --- Trial cuts ---
    # The repeated layers between the first and the last of a kind are split into groups of about
    # `layers_per_trial`, within these bounds on the number of groups. Each group shares one trial.
    layers_per_trial: int = 3
    min_trial_groups: int = 3
    max_trial_groups: int = 7
    # All trials together take this many passes over the data, within the bounds on each trial.
    trial_passes: float = 0.5
    min_trial_samples: int = 16
    max_trial_samples: int = 64
    # A trial loses at least this share of what the layer explains. Less could vanish in rounding.
    min_trial_loss: float = 1e-3
    max_rank_options: int = 64  # The ranks that the search chooses from, for one layer.

    # --- `tolerance` ---
    # After this many candidates, the first that passes ends the search.
    tolerance_candidates: int = 7
    tolerance_unused: float = 0.8  # Below this share of it, a step that fails is gone around.
    tolerance_near_enough: float = 0.96  # An error of this share of the tolerance ends the search.
    # The search also ends once the passing and failing sizes are within this share of each other.
    tolerance_resolution: float = 0.01
    # The upper confidence bound of the error must be within this many times the tolerance.
    tolerance_leeway: float = 1.2
    # An error that rests on fewer effective samples than this gets a warning.
    min_effective_samples: int = 12

    # --- `max_drop` ---
    evaluate_calls: int = 9  # The calls of `evaluate`, besides the one on the dense model.
    # This many of those are on recovered candidates, since recovery takes far longer than a refit.
    recovered_evaluate_calls: int = 4
    # The bisection ends once its interval is under this share of the dense model's MACs.
    drop_resolution: float = 0.015
    # The first recovered candidates go this share of the way to the narrowest model, and not half,
    # since recovery moves the limit only a little.
    recovered_step: float = 0.25

    # --- Int8 ---
    int8_tolerance_share: float = 0.6  # Int8 may be predicted to take this share of a tolerance.
    # If the uncut int8 file misses a target, it is made again within these signal errors in turn.
    int8_error_limits: tuple[float, ...] = (math.inf, 0.03, 0.01)

    # --- `quality`. A candidate's strain is the share of the grade's allowance that it uses. ---
    max_uncut_strain: float = 0.75  # If int8 alone uses more, no cut is tried.
    mended_strain: float = 0.5  # If it uses more than all, the next int8 file aims for this.
    # A cut's depth is the logarithm of its predicted speed-up. The first has this one, unless the
    # error of int8 alone suggests another within the bounds.
    first_depth: float = 0.5
    first_depth_bounds: tuple[float, float] = (0.2, 0.9)
    # The search ends after this many cuts if two within the given depth of each other lie on both
    # sides of the limit, and after the last number in any case.
    quality_cuts: int = 3
    narrow_bracket: float = 0.25
    max_quality_cuts: int = 7
    aimed_strain: float = 0.9  # Each aims for this share of the limit.
    strain_exponent: float = 2.0  # The strain that a cut adds grows with this power of its depth.
    # If the first cut has more strain than this or gains no speed, one of channels alone is tried
    # as its rival. Where the first was nearer to passing, the two measured alike.
    rival_strain: float = 2.0
    # The first cut that is recovered has at most about this strain before. The next depends on how
    # that one does.
    recoverable_strain: float = 1.5
    hopeless_strain: float = 6.0  # If even the mildest cut has this, none is recovered.
    recovered_cuts: int = 2  # They share the steps or the time for recovery.

    # --- `speedup` ---
    speed_near_enough: float = 0.965  # A time of this share of the allowed one ends the search.
    # The latency model is fitted this often. A later fit would only chase its own next error.
    latency_fits: int = 2
    # After this many timed shapes the first that is fast enough ends the search, and after twice
    # as many it ends anyway.
    speed_rounds: int = 6

    # --- The frontier ---
    # Each candidate removes one of these shares of all that could be removed.
    frontier_cuts: tuple[float, ...] = (0.15, 0.3, 0.45, 0.6, 0.75)
    # Recovering all of the candidates takes this many times the training steps of one model.
    frontier_recovery_effort: float = 1.5


TUNING = SearchTuning()
