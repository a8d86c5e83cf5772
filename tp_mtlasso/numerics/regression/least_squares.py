"""One layer as a regression from its inputs to its outputs, and the choice among those inputs.

With few samples per unknown, a plain least-squares fit is mostly noise, so the weights are damped
towards the layer's current ones. That is equivalent to mixing in samples of independent noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tp_mtlasso.numerics.regression.forms import Form, GramForm, SampleForm, take_rows
from tp_mtlasso.numerics.regression.moments import Moments, RegressionRows
from tp_mtlasso.numerics.regression.tuning import TUNING
from tp_mtlasso.utils import linalg

# Dampings are fractions of a feature's variance. Below these, the rounding error of the moments, or
# of their inverse, dominates.
_MIN_DAMPING = {torch.float32: 1e-5, torch.float64: 1e-7}
_ALWAYS_SAFE_DAMPING = 1e-3  # A damping this large always outweighs that rounding error.


@dataclass(frozen=True)
class LeastSquares:
    """A damped regression, in Gram form, in which each neuron owns an equal block of features.

    The blocks are consecutive. This is the problem on which neurons are selected.
    """

    gram: Tensor  # P×P, positive definite
    cross: Tensor  # P×D


@dataclass(frozen=True)
class Regression:
    """One linear or convolutional layer as a regression from P features to D outputs.

    Attributes:
        moments: The means and second moments of the fitted samples.
        prior: The layer's current weights (groups × P × D), towards which a fit is damped.
        has_intercept: Whether a constant may be fitted too.
        importance: The weight of each output in the loss (groups × 1 × D).
        held_out: Samples that are not fitted and only score a fit, or None if there are none.
        relu_rows: The fitted samples themselves, if a ReLU follows the layer and they could be kept
            in memory. Otherwise it is empty.
        taps: If a convolution is approximated as a pointwise layer with a copy of its outputs for
            each kernel position, the number of those positions. Otherwise it is 1.
        mixing: A matrix by which the errors of the outputs, scaled by the root of their importance,
            are multiplied before they are squared. None stands for the identity.
    """

    moments: Moments
    prior: Tensor
    has_intercept: bool
    importance: Tensor
    held_out: RegressionRows | None = None
    relu_rows: Sequence[RegressionRows] = ()
    taps: int = 1
    mixing: Tensor | None = None

    @classmethod
    def of_separate_taps(
        cls, channels: Moments, weights: Tensor, importance: Tensor
    ) -> "Regression":
        """Return a cheap version of a convolution's regression that assumes uncorrelated taps.

        The convolution, with its dense `weights`, is treated as a pointwise layer that has one copy
        of its outputs for each tap. That needs only the moments of the input `channels`. There is
        no intercept, since no bias could stand in for a tap that padding or a stride skips.
        """
        by_tap = weights.to(channels.feature_mean).unflatten(
            1, (-1, channels.feature_mean.shape[2])
        )
        prior, taps = by_tap.transpose(1, 2).flatten(2), by_tap.shape[1]
        gram, mean = channels.centred.as_gram().gram, channels.feature_mean
        moments = replace(channels, centred=GramForm(gram, gram @ prior), target_mean=mean @ prior)
        return cls(moments, prior, False, importance.repeat(1, 1, taps), taps=taps)

    def separate_taps(self, taps: int) -> "Regression":
        """Return the cheap version of a convolution's regression, from its middle tap's inputs."""
        middle = torch.arange(self.prior.shape[1], device=self.prior.device).view(taps, -1)[
            taps // 2
        ]
        centred, mean = self.moments.about_zero(0, middle), self.moments.feature_mean[..., middle]
        channels = replace(self.moments, centred=centred, feature_mean=mean)
        return self.of_separate_taps(channels, self.prior, self.importance)

    @cached_property
    def feature_variance(self) -> Tensor:
        """The scale of each feature's damping penalty, of shape groups × P.

        It is the average of the feature's variance and the median variance, so that weak features
        are damped too. Without an intercept, mean squares replace the variances.
        """
        variances = self.moments.centred.variances()
        squares = variances + self.moments.feature_mean[:, 0].square()
        # A constant feature's variance is only rounding error, proportional to its mean square.
        rounding = _MIN_DAMPING[variances.dtype] * squares
        variances = variances + rounding if self.has_intercept else squares
        # Tiny variances, as after a SiLU far into its negative range, lose their digits to
        # underflow. They are left out of the median.
        precision = torch.finfo(variances.dtype)
        reliable = variances > precision.tiny / precision.eps**2
        if not reliable.any():
            return torch.ones_like(variances)
        return (variances + variances[reliable].median()) / 2

    @property
    def damping(self) -> float:
        """A first guess of the relative damping, which grows with the unknowns per sample."""
        unknowns_per_sample = self.prior.shape[1] / self.moments.count
        return self.clamp_damping(0.1 * unknowns_per_sample * min(3 * unknowns_per_sample, 1))

    def clamp_damping(self, damping: float) -> float:
        """Return `damping`, raised if necessary to outweigh the rounding error of the moments."""
        return damping if damping >= _ALWAYS_SAFE_DAMPING else max(damping, self._min_safe_damping)

    @cached_property
    def _min_safe_damping(self) -> float:
        """The smallest damping found that keeps the rounded Gram matrix positive definite."""
        form = self.moments.about_zero(not self.has_intercept)
        damping = _MIN_DAMPING[self.prior.dtype]
        if isinstance(form, SampleForm):
            return 10 * damping
        while damping < _ALWAYS_SAFE_DAMPING:
            gram = form.gram.to(torch.float64, copy=True)
            gram.diagonal(dim1=1, dim2=2).add_(self.feature_variance, alpha=damping / 2)
            if linalg.cholesky(gram) is not None:
                break
            damping *= 4
        return damping

    @cached_property
    def ridge_unit(self) -> float:
        """The unit in which ridge penalties on this layer are given.

        A penalty of one unit keeps the fitted weights smaller than the current ones, however weak
        the features are.
        """
        cross_norm = self.moments.about_zero(not self.has_intercept).cross.norm()
        prior_norm = self.prior.norm()
        return max(
            float(self.feature_variance.mean()),
            float(cross_norm / prior_norm) if prior_norm else 0.0,
        )

    def selection_problems(
        self, columns: Tensor, others: Tensor, damping: float | None = None, *, mixed: bool = True
    ) -> list[LeastSquares]:
        """Build the damped least-squares problems on which a hidden layer's neurons are selected.

        Args:
            columns: The feature indices of each candidate neuron, of shape neurons × block.
            others: The indices of features that are certain to stay. They are eliminated from the
                problem by a Schur complement.
            damping: The relative damping, or None for the default.
            mixed: Whether to apply `mixing`. A residual stream is chosen without it, since the
                directions that its readers ignore still count in the statistics of its norms.

        Returns:
            One problem for each group of the convolution, with the outputs weighted by importance.
        """
        used = torch.cat([columns.flatten(), others])
        form = self.moments.about_zero(not self.has_intercept, used)
        prior = take_rows(self.prior, used)
        damping_scale = self.feature_variance[:, used]
        if (
            isinstance(form, SampleForm)
            and len(used) > max(TUNING.max_selection_features, len(columns))
            and not len(others)
        ):
            form, prior, damping_scale = _project_on_leading_components(
                form, prior, damping_scale, len(columns)
            )
        form = form.as_gram()
        penalty = (damping or self.damping) * damping_scale
        # Dead features are not pulled towards the prior. Otherwise the damping alone would make a
        # dead neuron with large out-weights seem worth keeping.
        prior_penalty = (penalty * (form.variances() > 0))[..., None]
        cross = (
            torch.addcmul(form.cross, prior_penalty, prior).double().mul_(self.importance.sqrt())
        )
        use_float32 = len(used) > TUNING.float64_max_features and _is_float32_safe(
            penalty, form.variances(), cross
        )
        gram = form.gram.to(torch.float32 if use_float32 else torch.float64, copy=True)
        gram.diagonal(dim1=1, dim2=2).add_(penalty)
        cross = mix_outputs(cross.to(gram), self.mixing if mixed else None)
        if len(others):
            count = columns.numel()
            factor = torch.linalg.cholesky(gram[:, count:, count:])
            explained = torch.cholesky_solve(gram[:, count:, :count], factor).mT
            cross = cross[:, :count] - explained @ cross[:, count:]
            gram = gram[:, :count, :count] - explained @ gram[:, count:, :count]
        return [LeastSquares(*pair) for pair in zip(gram, cross, strict=True)]


def mix_outputs(values: Tensor, mixing: Tensor | None) -> Tensor:
    """Multiply the outputs, along the last axis of `values`, by `mixing` unless that is None."""
    return values if mixing is None else values @ mixing.to(values)


def _is_float32_safe(penalty: Tensor, variances: Tensor, cross: Tensor) -> bool:
    """Return whether a damped least-squares problem can safely be solved in single precision.

    The penalty must outweigh the rounding error, and no square may overflow or underflow.
    """
    sizes = (float(size) for size in (penalty.min(), variances.max(), cross.abs().max()))
    return bool((penalty >= TUNING.float32_min_penalty * variances).all()) and all(
        1e-10 < size < 1e10 for size in sizes
    )


def _project_on_leading_components(
    form: SampleForm, prior: Tensor, damping_scale: Tensor, width: int
) -> tuple[Form, Tensor, Tensor]:
    """Shrink a regression by replacing each neuron's features with their top principal components.

    Each of the `width` neurons owns an equal block of consecutive features.

    Returns:
        The problem, the prior weights and the damping scale, all in the reduced features.
    """
    blocks = form.features.unflatten(2, (width, -1)).transpose(1, 2)  # groups × K × N × block
    count = min(max(TUNING.max_selection_features // width, 1), blocks.shape[3])
    # In single precision LAPACK can return NaN for a neuron that is nearly always silent.
    axes = torch.linalg.eigh((blocks.mT @ blocks).double()).eigenvectors[..., -count:].to(blocks)
    return (
        SampleForm((blocks @ axes).transpose(1, 2).flatten(2), form.targets),
        (axes.mT @ prior.unflatten(1, (width, -1))).flatten(1, 2),
        damping_scale.unflatten(1, (width, -1)).mean(2).repeat_interleave(count, 1),
    )
