"""The tuned constants for noticing data that does not suit the dense model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SuitabilityTuning:
    """The thresholds of the signs of a mismatch, and the sizes of the samples behind them."""

    # The dense model is tried on about this many samples.
    trial_samples: int = 32
    # With fewer samples than this, only a gross mismatch counts.
    enough_samples: int = 16
    # The activations of at most this many samples of a batch are kept.
    max_batch_samples: int = 128
    # This many positions of each sample are kept at the first BatchNorm.
    max_positions: int = 256
    # At most this many samples or positions are examined in the first hidden layer.
    max_first_layer_rows: int = 4096

    # A BatchNorm's statistics count only after this many training steps.
    min_norm_steps: int = 16
    # The first BatchNorm's inputs may lie this many standard deviations from their training mean.
    max_norm_distance: float = 2.3
    # Their standard deviation may fall to this share of that in training. For comparison,
    # ImageNet's normalisation changes it by a factor of 4.4.
    min_norm_deviation: float = 0.3
    # A gross mismatch is this many times beyond those two limits.
    gross_factor: int = 4

    # A logit or a logit margin above this is saturated. Trained classifiers have margins of 1 to
    # 30.
    saturated_logit: float = 100.0
    # Logits with a smaller standard deviation leave all classes about equally likely.
    flat_logit_deviation: float = 0.15
    # Logits are constant if their variation between samples is under this share of their size.
    constant_logit_variation: float = 0.03
    # Saturation counts only if the first layer reads a value at least this large.
    large_input: float = 8.0
    # A sample with fewer values is not taken for an image.
    min_pixels: int = 32

    # A neuron is idle if it fires on a smaller share of the rows than this.
    idle_rate: float = 0.02
    # It takes this many idle neurons, and as many active ones, to compare their weights.
    min_compared_neurons: int = 8
    # A rectifier gives its idle neurons less than this share of the others' output.
    rectifier_leak: float = 0.1
    # More than this share of the first hidden layer must be idle. The wrong scale idles a quarter
    # to a half of it.
    min_idle_share: float = 0.2
    # Inputs are faint if they move the first layer by less than this times its biases.
    faint_signal: float = 0.1
    # Faint inputs count above this `idle_strength`. It measured over 0.5 in the wrong scale, and up
    # to 0.33 in models that were trained on tiny inputs.
    faint_idle_strength: float = 0.4
    # Inputs are huge if they move the first layer by more than this times its biases.
    huge_signal: float = 100.0
    # Huge inputs count above this `idle_strength`. It measured over 0.75 in the wrong scale, and up
    # to 0.53 in models with large outputs that were trained on raw inputs.
    huge_idle_strength: float = 0.6
    # Huge inputs also count only if the typical output is larger than this.
    large_output: float = 20.0
    # The outputs must also exceed this share of the first layer's signal. It measured under 0.02 in
    # models that were trained to scale large inputs down.
    scaled_down_gain: float = 0.1

    # Only a corner of each weight matrix, of this many rows and columns, is examined for signs of
    # training.
    weight_corner_side: int = 256
    # A matrix with fewer rows or columns is not examined.
    min_weight_side: int = 8
    # A matrix is trained if its top singular value is over this many times that of a random one.
    structured_peak: float = 1.2


TUNING = SuitabilityTuning()
