"""The tuned constants of recovery."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RecoveryTuning:
    """Numbers that trade the quality of distillation against time and memory."""

    # --- The default number of steps ---
    # As many epochs are run as fit in this many MACs, which is minutes on one CPU core.
    cpu_macs: float = 2e13
    # An accelerator gets this many times the MACs.
    accelerator_factor: int = 100
    # Up to this many times the MACs are spent in order to see every sample once.
    new_data_budgets: float = 3.0
    min_epochs: int = 3  # These are counted in the samples that the refit used.
    max_epochs: int = 40
    max_augmented_epochs: int = 100
    max_timed_epochs: int = 1000
    max_steps: int = 20_000
    # With a time limit, the need for augmentation is judged by this many MACs for each minute.
    macs_per_minute: float = 3e12
    # New data is seen this often before it is augmented, after which the teacher must run anew.
    plain_text_epochs: int = 4
    plain_image_epochs: int = 1

    # --- Stopping early, which only the default number of steps allows ---
    # Training must show a gain in about the time of this many dense passes over the fitted samples.
    trial_passes: float = 3.0
    trial_step_bounds: tuple[int, int] = (16, 64)
    # Later on, the held-out loss must fall by this share within so many checks.
    min_gain: float = 0.01
    patience: int = 3
    # A model that must reach a grade is given up if it is behind after this share of its steps.
    min_progress_to_judge: float = 0.24
    # More training would not change the verdict once this share of "close" is all that is used.
    settled_strain: float = 0.3

    # --- Saving time ---
    max_target_bytes: int = 4 << 30  # The teacher's stored responses take at most this much disk.
    max_rounded_loss: float = 1.1  # Bfloat16 is used if it multiplies no loss by more than this.
    checked_samples: int = 384  # The most held-out samples that a check runs.

    # --- Batch sizes ---
    batch_samples: int = 16  # For images and other inputs with positions.
    batch_tokens: int = 512  # For text.
    batch_rows: int = 64  # For tables. It is also the most texts in a batch.
    # The probe, on which moments and the first learning rate are measured, has this many samples,
    # or fewer if they would have more than `probe_tokens` tokens.
    probe_samples: int = 64
    probe_tokens: int = 2048

    # --- The loss ---
    # The divergence between the outputs, and the error of the feature map, are scaled to have
    # these values before training. The weight of an output's squared error is set by its task.
    divergence_weight: float = 1.0
    feature_map_weight: float = 3.0
    # This is the relative damping of the fit that maps the student's channels to the teacher's.
    projection_ridge: float = 1e-4

    # --- The first learning rate ---
    # The rate is the one at which a step of pure noise would add this share to the loss.
    noise_loss_share: float = 2e-4
    # It is also so low that a step along the gradient moves the median layer's outputs by at most
    # this share of the student's error.
    max_step_effect: float = 0.08
    # The first random step that is tried changes the median parameter by this share of its norm.
    first_trial_size: float = 0.01
    # A trial aims to raise the loss by this share.
    trial_rise: float = 0.1
    # A rise below this range is lost in kinks and rounding, and one above it is not quadratic.
    trusted_rises: tuple[float, float] = (0.02, 0.5)
    trial_probe_share: float = 1 / 8  # The share of the probe that each trial runs on.
    max_trials: int = 5

    # --- The schedule ---
    warm_up_steps: int = 10
    # The held-out loss is also checked this many steps after each start, so that a rate that is
    # far too high wastes few steps.
    early_check_step: int = 12
    checks: int = 8  # The regular checks of the held-out loss, evenly spaced.
    max_steps_per_check: int = 250  # A long run has more of them, so that a kill loses little.
    # The running average of the weights spans this many of its horizons between two checks.
    horizons_per_check: int = 2
    # If the early check finds less than this share of the first loss, there is much to gain, as in
    # a model that was never refitted, and the rate is multiplied by `fast_start_factor`.
    fast_start_loss: float = 0.93
    fast_start_factor: int = 5
    # A check that finds this many times the best loss is a setback. Training then goes back to the
    # best weights, and the rate is divided by `setback_divisor`.
    setback_loss: float = 1.05
    setback_divisor: int = 3
    max_setbacks: int = 4
    # The shares of the trained change that are tried, in this order, until the cost is under the
    # cap and the errors have not risen.
    kept_shares: tuple[float, ...] = (1, 0.75, 0.5, 0.25, 0.1)

    # --- The optimizer ---
    adam_betas: tuple[float, float] = (0.9, 0.99)
    # This share of the mean gradient is added to Adam's denominator, so idle weights do not drift.
    gradient_floor: float = 0.1
    # This share of the mean eigenvalue is added before whitening. Less damping would free more
    # directions than a few samples can fit.
    whitening_damping: float = 0.3
    whitening_rows: int = 2048  # The rows that are taken from one call of a layer.
    # This share of a layer's mean variance is added to the variance of each of its outputs.
    variance_floor: float = 0.1
    # This share of the median layer's sensitivity is added to each, so that a layer with almost
    # no effect on the loss does not take huge steps.
    sensitivity_floor: float = 0.01
    # Wider layers are not trained. Their outputs are a vocabulary that the data mostly lacks.
    max_trained_channels: int = 8192
    # With a smaller share of nonzero weights, a layer counts as sparse and keeps its zeros.
    min_dense_share: float = 0.99

    # --- The default augmentation ---
    image_shift: float = 1 / 8  # The largest shift, as a share of the image's side.
    image_patch: float = 1.2  # The largest pasted patch, likewise, before the edges clip it.
    min_image_side: int = 16  # Smaller inputs are not taken for images.
    min_vocabulary: int = 1000  # Indices into a smaller table are not taken for text.
    # The share of tokens that are drawn at random, to show the student words that the data lacks.
    random_token_share: float = 0.1


TUNING = RecoveryTuning()
