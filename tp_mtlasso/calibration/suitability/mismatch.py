"""Noticing data that the dense model plainly was not made for, such as unscaled pixels.

The slim model follows the dense one only on inputs like the calibration data, so a small error on
the wrong data says nothing. The size of the inputs alone is no evidence, since some models are
trained on raw values. Each sign here is something that the dense model does with them.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_mtlasso.calibration.suitability.first_layer import FirstLayer
from tp_mtlasso.calibration.suitability.response import Response
from tp_mtlasso.calibration.suitability.training_signs import (
    has_moved_weights,
    has_structured_weights,
)
from tp_mtlasso.calibration.suitability.tuning import TUNING
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.data.samples import Samples, take_first_batches
from tp_mtlasso.errors import first_line
from tp_mtlasso.model.calling import Runner, result_or_error
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.utils.trees import map_tensors, tensors

_MAX_PIXEL = 255


def find_mismatch(run: Runner, samples: Samples, example: Any, task: TaskName | None) -> str | None:
    """Return a message with the cause and the remedy if the data does not suit the dense model.

    Args:
        run: Calls the dense model.
        example: The user's `example_inputs`, which count as evidence only if they are a real
            sample.
        task: The task that the user gave for the first output, or "classes" if the model shows that
            it classifies, or None.

    Returns:
        None if nothing seems wrong. If the check itself fails, a message says so, and nothing is
        raised.
    """
    # The slim model is finished, and a check that cannot work on it must not lose it.
    result = result_or_error(lambda: _describe_mismatch(run, samples, example, task))
    if not isinstance(result, Exception):
        return result
    return (
        f"The check that the data suits the dense model failed ({first_line(result)}). Make sure "
        "yourself that the data is scaled and normalised as in training."
    )


def _describe_mismatch(
    run: Runner, samples: Samples, example: Any, task: TaskName | None
) -> str | None:
    """Return a message about the first sign of a mismatch in the fitted or the held-out data."""
    magnitudes: list[float] = []
    for name, batches in (("calibration", samples.fit), ("validation", samples.validation)):
        trial = _Trial(
            run, take_first_batches(batches, TUNING.trial_samples), samples, example, task
        )
        if trial.values is None or any(
            passed / 2 < trial.magnitude < 2 * passed for passed in magnitudes
        ):
            continue  # The data holds only tokens, or is scaled like data that has passed.
        magnitudes.append(trial.magnitude)
        if (sign := trial.find_sign()) is not None:
            low, high = trial.values.aminmax()
            return (
                f"The dense model does not seem to be made for the {name} data, which has values "
                f"from {low:.3g} to {high:.3g}: {sign}. Scale and normalise the data as in "
                "training, and prune the dense model again."
            )
    return None


@dataclass(frozen=True)
class _Trial:
    """A trial of the dense model on a few batches, which looks for signs of wrongly scaled data.

    Each `_check_` method returns a sign, which is a clause for the user's message, or None.
    """

    run: Runner
    batches: list[Any]
    samples: Samples
    example: Any
    task: TaskName | None

    def find_sign(self) -> str | None:
        """Return a clause that describes the first sign of wrongly scaled data, or None."""
        if self._has_norm_statistics:  # These describe the training data, so they are enough.
            return self._check_norm_statistics()
        return (
            self._check_example_scale()
            or self._check_saturation()
            or self._check_constant_logits()
            or self._check_pixels_too_large()
            or self._check_pixels_too_small()
            or self._check_first_layer()
        )

    @cached_property
    def values(self) -> Tensor | None:
        """The batches' largest float input as samples × values, or None if they have none."""
        inputs = [x for batch in self.batches if (x := _main_input(batch)) is not None]
        rows = [
            x[: 4 * TUNING.trial_samples].flatten(1)
            for x in inputs
            if x.shape[1:] == inputs[0].shape[1:]
        ]
        return torch.cat(rows).nan_to_num(0, 0, 0) if rows else None

    @cached_property
    def magnitude(self) -> float:
        """The root mean square of the input values."""
        assert self.values is not None
        return _root_mean_square(self.values)

    @cached_property
    def _response(self) -> Response:
        """The dense model's recorded activations on the batches."""
        return Response.of(self.run, self.batches)

    @cached_property
    def _is_trained(self) -> bool:
        """Whether the model's weights show the structure that training gives them."""
        return has_structured_weights(self.run.model)

    @cached_property
    def _has_enough_samples(self) -> bool:
        """Whether the batches hold enough samples to show more than a gross mismatch."""
        return sum(map(count_samples, self.batches)) >= TUNING.enough_samples

    @property
    def _has_norm_statistics(self) -> bool:
        """Whether the model has a first BatchNorm whose running statistics come from training."""
        if (norm := self._response.norm) is None:
            return False
        if steps := int(getattr(norm, "num_batches_tracked", None) or 0):
            initial_share = (1 - (getattr(norm, "momentum", None) or 1)) ** steps
            return steps >= TUNING.min_norm_steps and initial_share < 0.5 * min(
                norm.running_var.mean(), 0.2
            )
        # Older checkpoints and frozen norms do not count their steps.
        return bool(norm.running_mean.any()) and self._is_trained

    def _check_norm_statistics(self) -> str | None:
        """Return a sign if the first BatchNorm's inputs are far from its running statistics."""
        norm, x = self._response.norm, self._response.norm_inputs
        assert x is not None
        mean, variance = (t.cpu().double() for t in (norm.running_mean, norm.running_var))
        alive = variance > getattr(norm, "eps", 1e-5)
        if not alive.any():
            return None
        x, mean, variance = x[:, alive].double(), mean[alive], variance[alive]
        margin = 1 if self._has_enough_samples else TUNING.gross_factor
        # Medians keep a few outlying samples or channels from deciding.
        squares = (x - mean[:, None]).square().mean(2) / variance
        if (
            distance := math.sqrt(squares.median(1).values.median())
        ) > TUNING.max_norm_distance * margin:
            return (
                f"the inputs of its first BatchNorm lie {distance:.3g} standard deviations from "
                "the mean that they had in training"
            )
        if not self._has_enough_samples and x.shape[2] == 1:
            return None
        # The variances are summed, since smooth images leave fine-edge detectors quiet.
        relative_deviation = math.sqrt(x.var((0, 2)).sum() / variance.sum())
        if relative_deviation < TUNING.min_norm_deviation / margin:
            return (
                f"the inputs of its first BatchNorm vary only {relative_deviation:.2g} times "
                "as much as they did in training"
            )
        return None

    def _check_example_scale(self) -> str | None:
        """Return a sign if `example_inputs` is a real sample in another scale than the data.

        The example counts as real if it correlates strongly with some sample, which noise never
        does.
        """
        values, example = self.values, _main_input(self.example)
        assert values is not None
        if example is None or example[0].numel() != values.shape[1] or not self._has_enough_samples:
            return None
        example = example[0].flatten().to(values)
        patterns = F.normalize(values - values.mean(1, keepdim=True))
        correlation = (
            (patterns @ F.normalize(example - example.mean(), dim=0)).max().clamp(max=0.999)
        )
        if not (
            correlation > 0.5 and correlation.atanh() * math.sqrt(max(len(example) - 3, 0)) > 6
        ):
            return None
        inputs = map(_main_input, self.samples.fit + self.samples.validation)
        deviations = torch.cat([x.flatten(1).std(1, correction=0) for x in inputs if x is not None])
        if deviations.min() / 2 <= example.std() <= 2 * deviations.max():
            return None
        low, high = example.aminmax()
        return (
            f"`example_inputs` looks like a real sample but runs from {low:.3g} to {high:.3g}, so "
            "one of the two is scaled wrongly"
        )

    def _check_saturation(self) -> str | None:
        """Return a sign if large inputs drive a trained model to implausibly large outputs."""
        response = self._response
        if (scores := response.scores) is None or response.first_peak < TUNING.large_input:
            return None
        typical = float(scores.abs().median())
        if self._classifies(response):
            first, second = scores.topk(2).values.T
            margin = float((first - second).median())
            # A model that was trained on large inputs has learnt to scale them down.
            if margin > max(TUNING.saturated_logit, 1.5 * self.magnitude) and self._is_trained:
                return f"its top logit typically leads by {margin:,.0f}, where 1 to 30 is usual"
        are_logits = response.ending == "sigmoid" or self.task == "multilabel"
        if (
            are_logits
            and typical > max(TUNING.saturated_logit, self.magnitude)
            and self._is_trained
        ):
            return f"its outputs are saturated, with logits of about {typical:,.0f}"
        magnifies = typical > 3 * self.magnitude and self.task != "regression"
        if magnifies and self._are_pixels(_MAX_PIXEL) and self._is_trained:
            return f"it turns these unscaled pixels into outputs of about {typical:,.0f}"
        return None

    def _check_constant_logits(self) -> str | None:
        """Return a sign if a trained classifier gives almost the same logits for all samples."""
        response = self._response
        if (
            response.scores is None
            or not self._has_enough_samples
            or not self._classifies(response)
        ):
            return None
        if (
            _relative_variation(response.scores) < TUNING.constant_logit_variation
            and self._is_trained
        ):
            return "it gives all samples the same class, with almost the same logits"
        return None

    def _check_pixels_too_large(self) -> str | None:
        """Return a sign if the data is pixels of 0 to 255 and the model seems to expect 0 to 1.

        The evidence is the model's library, or higher confidence on the divided pixels. Saturation
        misses such cases, since a LayerNorm keeps the outputs in range whatever it gets.
        """
        response = self._response
        if (
            not self._are_pixels(_MAX_PIXEL)
            or response.first_peak < _MAX_PIXEL / 4
            or not self._is_trained
        ):
            return None
        declared = any(map(_takes_scaled_pixels, self.run.model.modules()))
        sign = "models of its library take pixels that are divided by 255" if declared else None
        if response.scores is None or not self._classifies(response):
            return sign
        if response.scores.softmax(1).amax(1).median() > 0.5:
            return None  # Even a library's model may have been fine-tuned on raw pixels.
        return sign or self._compare_confidence(1 / _MAX_PIXEL, "divided")

    def _check_pixels_too_small(self) -> str | None:
        """Return a sign if the data is pixels of 0 to 1 and the model seems to expect 0 to 255."""
        scores = self._response.scores
        if scores is None or not self._are_pixels(1):
            return None
        if scores.std(
            1, correction=0
        ).median() > TUNING.flat_logit_deviation or not has_moved_weights(self.run.model):
            return None
        return self._compare_confidence(_MAX_PIXEL, "multiplied")

    def _check_first_layer(self) -> str | None:
        """Return a sign if the inputs dwarf the first layer's biases, or vanish beside them.

        This works for any task. It counts only if the data also leaves trained neurons idle.
        """
        inputs = _main_input(batch := self.batches[0])
        if inputs is None or len(inputs) < TUNING.enough_samples or not self._is_trained:
            return None
        layer = FirstLayer.of(self.run, batch, inputs)
        if layer is None or not layer.bias or layer.idle_share <= TUNING.min_idle_share:
            return None
        ratio, scores = layer.signal / layer.bias, self._response.scores
        # A model that scales large inputs down learns too little for its idle neurons to differ.
        least_output = max(TUNING.large_output, TUNING.scaled_down_gain * layer.signal)
        has_large_outputs = scores is not None and scores.abs().median() > least_output
        is_faint = ratio < TUNING.faint_signal and layer.idle_strength > TUNING.faint_idle_strength
        is_huge = ratio > TUNING.huge_signal and layer.idle_strength > TUNING.huge_idle_strength
        if is_faint or (is_huge and has_large_outputs):
            size = f"{ratio:,.0f}" if ratio > 1 else f"only {ratio:.2g}"
            return (
                f"the data moves its first layer by {size} times the size of the biases, and "
                f"{layer.idle_share:.0%} of that layer's trained neurons never fire"
            )
        return None

    def _compare_confidence(self, factor: float, verb: str) -> str | None:
        """Return a sign if the model classifies far more confidently with the inputs × `factor`.

        `verb` is "divided" or "multiplied", and says in the message what is done with 255.
        """
        if not self._has_enough_samples:
            return None
        batches = [_scale_main_input(batch, factor) for batch in self.batches]
        other = result_or_error(partial(Response.of, self.run, batches))
        if isinstance(other, Exception) or other.scores is None or not self._classifies(other):
            return None
        assert self._response.scores is not None
        both = self._response.scores, other.scores
        before, after = (float(logits.softmax(1).amax(1).median()) for logits in both)
        # Any network is confident on large inputs, but an untrained one always picks one class.
        if after > max(before + 0.3, 2 * before) and _relative_variation(other.scores) > 0.75:
            return (
                f"it gives its top class a probability of about {before:.2f}, but of {after:.2f} "
                f"if the data is {verb} by 255"
            )
        return None

    def _classifies(self, response: Response) -> bool:
        """Return whether the scores in `response` are the logits of mutually exclusive classes."""
        scores = response.scores
        if scores is None or scores.shape[1] < 2 or response.ending == "sigmoid":
            return False
        if self.task is not None or response.ending == "softmax":
            return self.task in ("classes", None)
        # A cross-entropy makes one logit rise where the others fall, so their sum varies little.
        return len(scores) >= 8 and bool(scores.sum(1).var() < 0.6 * scores.var(0).sum())

    def _are_pixels(self, top: float) -> bool:
        """Return whether the values fill the range from 0 to `top`, in most of their columns."""
        assert self.values is not None
        peaks = self.values.amax(0)
        fits = self.values.min() >= 0 and peaks.max() <= top and peaks.median() > top / 4
        return len(peaks) >= TUNING.min_pixels and bool(fits)


def _main_input(batch: Any) -> Tensor | None:
    """Return the largest floating-point tensor of two or more dimensions in `batch`, or None."""
    candidates = [x for x in tensors(batch) if x.is_floating_point() and x.dim() > 1 and x.numel()]
    return max(candidates, key=Tensor.numel, default=None)


def _scale_main_input(batch: Any, factor: float) -> Any:
    """Return `batch` with its largest floating-point tensor multiplied by `factor`."""
    pixels = _main_input(batch)
    return map_tensors(lambda x: x * factor if x is pixels else x, batch)


def _root_mean_square(values: Tensor) -> float:
    """Return the root mean square of all of `values`, computed in float64."""
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) / math.sqrt(values.numel())


def _relative_variation(logits: Tensor) -> float:
    """Return the share of the norm of `logits` (samples × classes) that varies between samples."""
    logits = logits - logits.mean(1, keepdim=True)
    return float((logits - logits.mean(0)).norm() / logits.norm())


def _takes_scaled_pixels(module: Any) -> bool:
    """Return whether `module` is a transformers or timm vision model, made for scaled pixels."""
    is_timm = "mean" in (getattr(module, "pretrained_cfg", None) or ())
    return is_timm or getattr(module, "main_input_name", None) == "pixel_values"
