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
from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.data.samples import Samples, leading
from tp_mtlasso.errors import first_line
from tp_mtlasso.model.calling import Runner, result_or_error
from tp_mtlasso.model.task import TaskName
from tp_mtlasso.utils.trees import map_tensors, tensors

_SAMPLES = 32  # that are tried
_ENOUGH = 16  # samples, with fewer of which only a gross mismatch counts
_TOO_WIDE, _TOO_NARROW = 2.3, 0.3  # ImageNet's normalisation changes the spread by a factor of 4.4
_GROSS = 4  # times further than those
_SATURATED = 100.0  # a logit margin. Trained classifiers have 1 to 30
_FLAT = 0.15  # a spread of logits that leaves all classes about equally likely
_CONSTANT = 0.03  # the logits' variation between samples, over their size
_LARGE_INPUT = 8.0
_BYTE = 255
_FEWEST_PIXELS = 32
_IDLE_SHARE = 0.2  # of the first hidden layer. The wrong scale idles a quarter to a half of it
_FAINT_IDLE_STRENGTH = 0.4  # over 0.5 in the wrong scale, up to 0.33 if trained on tiny inputs
_HUGE_IDLE_STRENGTH = 0.6  # over 0.75 in the wrong scale, up to 0.53 if trained on raw inputs
_FAINT_SIGNAL, _HUGE_SIGNAL = 0.1, 100.0  # times the first layer's biases
_LARGE_OUTPUT = 20.0
_SCALED_DOWN = 0.1  # outputs over first pre-activations: under 0.02 if trained to scale down


def find_mismatch(run: Runner, samples: Samples, example: Any, task: TaskName | None) -> str | None:
    """Return a message with the cause and the remedy, if the data does not suit the dense model.

    Args:
        run: calls the dense model.
        example: the user's `example_inputs`, which count as evidence only if they are real.
        task: what the user says of the first output, or "classes" if the model shows that.
    """
    try:
        return _describe_mismatch(run, samples, example, task)
    except Exception as error:  # The slim model is finished, and a failed check must not lose it.
        return (
            "The check that the data suits the dense model failed "
            f"({first_line(error)}). Make sure yourself that the data is "
            "scaled and normalised as in training."
        )


def _describe_mismatch(
    run: Runner, samples: Samples, example: Any, task: TaskName | None
) -> str | None:
    """Return a message about the first sign of a mismatch in the fitted or the held-out data."""
    sizes: list[float] = []
    for name, batches in (("calibration", samples.fit), ("validation", samples.validation)):
        trial = _Trial(run, leading(batches, _SAMPLES), samples, example, task)
        if trial.values is None or any(size / 2 < trial.size < 2 * size for size in sizes):
            continue  # it holds only tokens, or is scaled like the data that has just passed
        sizes.append(trial.size)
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
    """The dense model on a few batches. Each sign is a clause for the message, or None."""

    run: Runner
    batches: list[Any]
    samples: Samples
    example: Any
    task: TaskName | None

    def find_sign(self) -> str | None:
        if self._has_statistics:  # they describe the training data, so nothing else is needed
            return self._against_statistics()
        return (
            self._against_example()
            or self._saturation()
            or self._constancy()
            or self._better_scaled_down()
            or self._better_scaled_up()
            or self._check_first_layer()
        )

    @cached_property
    def values(self) -> Tensor | None:
        """The largest floating-point input of the first batches, as samples × values."""
        found = [x for batch in self.batches if (x := _main_input(batch)) is not None]
        rows = [x[: 4 * _SAMPLES].flatten(1) for x in found if x.shape[1:] == found[0].shape[1:]]
        return torch.cat(rows).nan_to_num(0, 0, 0) if rows else None

    @cached_property
    def size(self) -> float:
        assert self.values is not None
        return _root_mean_square(self.values)

    @cached_property
    def _response(self) -> Response:
        return Response.of(self.run, self.batches)

    @cached_property
    def _is_trained(self) -> bool:
        return has_structured_weights(self.run.model)

    @cached_property
    def _has_enough(self) -> bool:
        return sum(map(count_of, self.batches)) >= _ENOUGH

    @property
    def _has_statistics(self) -> bool:
        """Whether the first BatchNorm has forgotten its initial statistics."""
        if (norm := self._response.norm) is None:
            return False
        if steps := int(getattr(norm, "num_batches_tracked", None) or 0):
            initial_share = (1 - (getattr(norm, "momentum", None) or 1)) ** steps
            return steps >= _ENOUGH and initial_share < 0.5 * min(norm.running_var.mean(), 0.2)
        # Older checkpoints and frozen norms do not count their steps.
        return bool(norm.running_mean.any()) and self._is_trained

    def _against_statistics(self) -> str | None:
        norm, x = self._response.norm, self._response.norm_inputs
        assert x is not None
        mean, variance = (t.cpu().double() for t in (norm.running_mean, norm.running_var))
        alive = variance > getattr(norm, "eps", 1e-5)
        if not alive.any():
            return None
        x, mean, variance = x[:, alive].double(), mean[alive], variance[alive]
        margin = 1 if self._has_enough else _GROSS
        # Medians, so that neither a few outlying samples nor a few channels decide.
        squares = (x - mean[:, None]).square().mean(2) / variance
        if (distance := math.sqrt(squares.median(1).values.median())) > _TOO_WIDE * margin:
            return (
                f"the inputs of its first BatchNorm lie {distance:.3g} standard deviations from "
                "the mean that they had in training"
            )
        if not self._has_enough and x.shape[2] == 1:
            return None
        # The sum, since smooth images leave the channels that detect fine edges quiet.
        spread = math.sqrt(x.var((0, 2)).sum() / variance.sum())
        if spread < _TOO_NARROW / margin:
            return (
                f"the inputs of its first BatchNorm vary only {spread:.2g} times as much as they "
                "did in training"
            )
        return None

    def _against_example(self) -> str | None:
        """An example is real if it has the pattern of some sample, which noise never has."""
        values, example = self.values, _main_input(self.example)
        assert values is not None
        if example is None or example[0].numel() != values.shape[1] or not self._has_enough:
            return None
        example = example[0].flatten().to(values)
        patterns = F.normalize(values - values.mean(1, keepdim=True))
        likeness = (patterns @ F.normalize(example - example.mean(), dim=0)).max().clamp(max=0.999)
        if not (likeness > 0.5 and likeness.atanh() * math.sqrt(max(len(example) - 3, 0)) > 6):
            return None
        inputs = map(_main_input, self.samples.fit + self.samples.validation)
        spreads = torch.cat([x.flatten(1).std(1, correction=0) for x in inputs if x is not None])
        if spreads.min() / 2 <= example.std() <= 2 * spreads.max():
            return None
        low, high = example.aminmax()
        return (
            f"`example_inputs` looks like a real sample but runs from {low:.3g} to {high:.3g}, so "
            "one of the two is scaled wrongly"
        )

    def _saturation(self) -> str | None:
        response = self._response
        if (scores := response.scores) is None or response.first_peak < _LARGE_INPUT:
            return None
        typical = float(scores.abs().median())
        if self._classifies(response):
            first, second = scores.topk(2).values.T
            margin = float((first - second).median())
            # A model that was trained on large inputs has learnt to scale them down.
            if margin > max(_SATURATED, 1.5 * self.size) and self._is_trained:
                return f"its top logit typically leads by {margin:,.0f}, where 1 to 30 is usual"
        are_logits = response.ending == "sigmoid" or self.task == "multilabel"
        if are_logits and typical > max(_SATURATED, self.size) and self._is_trained:
            return f"its outputs are saturated, with logits of about {typical:,.0f}"
        magnifies = typical > 3 * self.size and self.task != "regression"
        if magnifies and self._are_pixels(_BYTE) and self._is_trained:
            return f"it turns these unscaled pixels into outputs of about {typical:,.0f}"
        return None

    def _constancy(self) -> str | None:
        response = self._response
        if response.scores is None or not self._has_enough or not self._classifies(response):
            return None
        if _variation(response.scores) < _CONSTANT and self._is_trained:
            return "it gives all samples the same class, with almost the same logits"
        return None

    def _better_scaled_down(self) -> str | None:
        """A LayerNorm keeps the outputs in range whatever it gets, but not their meaning."""
        response = self._response
        if not self._are_pixels(_BYTE) or response.first_peak < _BYTE / 4 or not self._is_trained:
            return None
        declared = any(map(_takes_scaled_pixels, self.run.model.modules()))
        sign = "models of its library take pixels that are divided by 255" if declared else None
        if response.scores is None or not self._classifies(response):
            return sign
        if response.scores.softmax(1).amax(1).median() > 0.5:
            return None  # even a library's model may have been fine-tuned on raw pixels
        return sign or self._compare_confidence(1 / _BYTE, "divided")

    def _better_scaled_up(self) -> str | None:
        scores = self._response.scores
        if scores is None or not self._are_pixels(1):
            return None
        if scores.std(1, correction=0).median() > _FLAT or not has_moved_weights(self.run.model):
            return None
        return self._compare_confidence(_BYTE, "multiplied")

    def _check_first_layer(self) -> str | None:
        """Return a sign if the inputs dwarf the first layer's biases, or vanish beside them.

        This needs no task. It counts only if the data also leaves trained neurons idle.
        """
        inputs = _main_input(batch := self.batches[0])
        if inputs is None or len(inputs) < _ENOUGH or not self._is_trained:
            return None
        layer = FirstLayer.of(self.run, batch, inputs)
        if layer is None or not layer.bias or layer.idle_share <= _IDLE_SHARE:
            return None
        ratio, scores = layer.signal / layer.bias, self._response.scores
        # A model that scales large inputs down learns too little for its idle neurons to differ.
        least_output = max(_LARGE_OUTPUT, _SCALED_DOWN * layer.signal)
        has_large_outputs = scores is not None and scores.abs().median() > least_output
        is_faint = ratio < _FAINT_SIGNAL and layer.idle_strength > _FAINT_IDLE_STRENGTH
        is_huge = ratio > _HUGE_SIGNAL and layer.idle_strength > _HUGE_IDLE_STRENGTH
        if is_faint or (is_huge and has_large_outputs):
            size = f"{ratio:,.0f}" if ratio > 1 else f"only {ratio:.2g}"
            return (
                f"the data moves its first layer by {size} times the size of the biases, and "
                f"{layer.idle_share:.0%} of that layer's trained neurons never fire"
            )
        return None

    def _compare_confidence(self, factor: float, verb: str) -> str | None:
        """Say so if the model is a far more confident classifier of the rescaled pixels."""
        if not self._has_enough:
            return None
        batches = [_rescale(batch, factor) for batch in self.batches]
        other = result_or_error(partial(Response.of, self.run, batches))
        if isinstance(other, Exception) or other.scores is None or not self._classifies(other):
            return None
        assert self._response.scores is not None
        both = self._response.scores, other.scores
        before, after = (float(logits.softmax(1).amax(1).median()) for logits in both)
        # Any network is confident of large inputs, but an untrained one of the same class for all.
        if after > max(before + 0.3, 2 * before) and _variation(other.scores) > 0.75:
            return (
                f"it gives its top class a probability of about {before:.2f}, but of {after:.2f} "
                f"if the data is {verb} by 255"
            )
        return None

    def _classifies(self, response: Response) -> bool:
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
        return len(peaks) >= _FEWEST_PIXELS and bool(fits)


def _main_input(batch: Any) -> Tensor | None:
    found = [x for x in tensors(batch) if x.is_floating_point() and x.dim() > 1 and x.numel()]
    return max(found, key=Tensor.numel, default=None)


def _rescale(batch: Any, factor: float) -> Any:
    pixels = _main_input(batch)
    return map_tensors(lambda x: x * factor if x is pixels else x, batch)


def _root_mean_square(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) / math.sqrt(values.numel())


def _variation(logits: Tensor) -> float:
    """Return the share of the logits' size that differs from sample to sample."""
    logits = logits - logits.mean(1, keepdim=True)
    return float((logits - logits.mean(0)).norm() / logits.norm())


def _takes_scaled_pixels(module: Any) -> bool:
    """Return whether this is a vision model of transformers or timm."""
    is_timm = "mean" in (getattr(module, "pretrained_cfg", None) or ())
    return is_timm or getattr(module, "main_input_name", None) == "pixel_values"
