"""One layer as a regression from its inputs to its outputs, and the choice among those inputs.

With few samples per unknown the plain least-squares fit is noise, so the weights are damped
towards those that the layer has. That is the same as mixing in samples of independent noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tp_mtlasso.regression.forms import HEAVY, Form, SampleForm, take_rows
from tp_mtlasso.regression.moments import Moments, Rows
from tp_mtlasso.utils import linalg

MOST_COLUMNS = 4096  # for a choice among more features than samples

# Of a feature's variance. Below this, the rounding of the moments, or of their inverse, takes over.
_LEAST_DAMPING = {torch.float32: 1e-5, torch.float64: 1e-7}
_SURELY_SAFE = 1e-3
_SMALL = 256  # features, for which double precision costs no time


@dataclass(frozen=True)
class LeastSquares:
    """A damped regression whose features are neurons' blocks of equal size, one after another."""

    gram: Tensor  # P×P, positive definite
    cross: Tensor  # P×D


@dataclass(frozen=True)
class Regression:
    moments: Moments
    prior: Tensor  # the present weights, groups × P × D
    has_intercept: bool
    importance: Tensor  # of each output, groups × 1 × D
    held_out: Rows | None = None
    rectified: Sequence[Rows] = ()  # the fitted rows, if a ReLU follows and they could be kept
    taps: int = 1  # of a convolution that is posed as a pointwise layer with outputs for each

    @cached_property
    def spread(self) -> Tensor:
        """What each feature is damped in proportion to: its variance, but not far below most."""
        variances = self.moments.centred.variances()
        squares = variances + self.moments.feature_mean[:, 0].square()
        # A constant feature's variance is mere rounding, in proportion to its size.
        rounding = _LEAST_DAMPING[variances.dtype] * squares
        variances = variances + rounding if self.has_intercept else squares
        # Squares any smaller, as behind a SiLU that is far off, lose their digits to underflow.
        precision = torch.finfo(variances.dtype)
        if not (sound := variances > precision.tiny / precision.eps**2).any():
            return torch.ones_like(variances)
        return (variances + variances[sound].median()) / 2

    @property
    def damping(self) -> float:
        """A first guess, from the number of unknowns per sample."""
        crowding = self.prior.shape[1] / self.moments.count
        return self.safe(0.1 * crowding * min(3 * crowding, 1))

    def safe(self, damping: float) -> float:
        """`damping`, or the least that outweighs the rounding of the moments if that is more."""
        return damping if damping >= _SURELY_SAFE else max(damping, self._least_safe)

    @cached_property
    def _least_safe(self) -> float:
        form = self.moments.about_zero(not self.has_intercept)
        damping = _LEAST_DAMPING[self.prior.dtype]
        if isinstance(form, SampleForm):
            return 10 * damping
        while damping < _SURELY_SAFE:
            gram = form.gram.to(torch.float64, copy=True)
            gram.diagonal(dim1=1, dim2=2).add_(self.spread, alpha=damping / 2)
            if linalg.cholesky(gram) is not None:
                break
            damping *= 4
        return damping

    @cached_property
    def ridge_unit(self) -> float:
        """A penalty that keeps the weights below the present ones, however faint the features."""
        pull, size = self.moments.about_zero(not self.has_intercept).cross.norm(), self.prior.norm()
        return max(float(self.spread.mean()), float(pull / size) if size else 0.0)

    def choice(
        self, columns: Tensor, others: Tensor, damping: float | None = None
    ) -> list[LeastSquares]:
        """For each group, the problem of choosing among the rows of `columns` (neurons × block).

        The features `others` are sure to stay, and are eliminated.
        """
        used = torch.cat([columns.flatten(), others])
        form = self.moments.about_zero(not self.has_intercept, used)
        prior, spread = take_rows(self.prior, used), self.spread[:, used]
        if (
            isinstance(form, SampleForm)
            and len(used) > max(MOST_COLUMNS, len(columns))
            and not len(others)
        ):
            form, prior, spread = _leading_components(form, prior, spread, len(columns))
        form, penalty = form.as_gram(), (damping or self.damping) * spread
        # Damping alone would make a dead neuron with large out-weights seem worth keeping.
        pull = (penalty * (form.variances() > 0))[..., None]
        cross = torch.addcmul(form.cross, pull, prior).double().mul_(self.importance.sqrt())
        single = len(used) > _SMALL and _suits_float32(penalty, form.variances(), cross)
        gram = form.gram.to(torch.float32 if single else torch.float64, copy=True)
        gram.diagonal(dim1=1, dim2=2).add_(penalty)
        cross = cross.to(gram)
        if len(others):
            own = columns.numel()
            factor = torch.linalg.cholesky(gram[:, own:, own:])
            explained = torch.cholesky_solve(gram[:, own:, :own], factor).mT
            cross = cross[:, :own] - explained @ cross[:, own:]
            gram = gram[:, :own, :own] - explained @ gram[:, own:, :own]
        return [LeastSquares(*pair) for pair in zip(gram, cross, strict=True)]


def _suits_float32(penalty: Tensor, variances: Tensor, cross: Tensor) -> bool:
    """Whether the damping outweighs its rounding, and no square could leave its range."""
    sizes = (float(size) for size in (penalty.min(), variances.max(), cross.abs().max()))
    return bool((penalty >= HEAVY * variances).all()) and all(1e-10 < size < 1e10 for size in sizes)


def _leading_components(
    form: SampleForm, prior: Tensor, spread: Tensor, width: int
) -> tuple[Form, Tensor, Tensor]:
    """The regression on each neuron's first principal components, in place of its whole block."""
    blocks = form.features.unflatten(2, (width, -1)).transpose(1, 2)  # groups × K × N × block
    count = min(max(MOST_COLUMNS // width, 1), blocks.shape[3])
    # In single precision LAPACK can return NaN for a neuron that is nearly always silent.
    axes = torch.linalg.eigh((blocks.mT @ blocks).double()).eigenvectors[..., -count:].to(blocks)
    return (
        SampleForm((blocks @ axes).transpose(1, 2).flatten(2), form.targets),
        (axes.mT @ prior.unflatten(1, (width, -1))).flatten(1, 2),
        spread.unflatten(1, (width, -1)).mean(2).repeat_interleave(count, 1),
    )
