"""Build each layer's regression of the dense model's outputs on the slim model's inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.influence import Influence
from tp_mtlasso.calibration.passes import Passes
from tp_mtlasso.calibration.rows import channel_rows, make_regression_rows
from tp_mtlasso.calibration.sampling import Sampling
from tp_mtlasso.calibration.sequential.streams import Stream
from tp_mtlasso.calibration.teacher_outputs import TeacherOutputs
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.errors import DataError, ModelError
from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.numerics.regression.forms import GramForm, take_rows
from tp_mtlasso.numerics.regression.least_squares import Regression
from tp_mtlasso.numerics.regression.moments import Accumulator, Moments, RegressionRows
from tp_mtlasso.structure.graph.sites import Site

# This is the variance of the artificial input of an expert that no token reaches.
_UNUSED_EXPERT_VARIANCE = 1e-12


@contextmanager
def collecting(
    calibration: Calibration,
    sites: list[Site],
    teacher: Teacher | None,
    *,
    exact: bool = False,
    restoring: Collection[Site] = (),
    rough: Collection[Site] = (),
    pointwise: Collection[Site] = (),
    targets: Mapping[Site, Site] | None = None,
) -> Iterator[Collector]:
    """Hook the layers in `sites`, and yield a `Collector` that builds their regressions in order.

    Args:
        calibration: The student, its data and its memory plan.
        sites: The linear and convolutional layers to visit, in the order of execution.
        teacher: The dense model, which gives the targets. If it is None, each layer's targets are
            its own outputs.
        exact: Whether to use every position, without sampling, and in double precision.
        restoring: The sites for which `Collector.collect_restoration` will be called.
        rough: The sites that get few rows, because they only need an estimate.
        pointwise: The sites for which `Collector.collect_pointwise` will be called.
        targets: For each site, another site whose outputs in the teacher it is fitted to. By
            default, each is fitted to its own counterpart.
    """
    samplings = {
        site: Sampling(
            calibration, site, exact, site in restoring, site in rough, site in pointwise
        )
        for site in sites
    }
    fitted_to = {s: targets[site] if targets else site for site, s in samplings.items()}
    student = Stream(
        calibration.run, sites, refitting=teacher is not None, bypassed=calibration.bypassed
    )
    dense = None if teacher is None else TeacherOutputs(teacher, fitted_to)
    passes = Passes(calibration, student, dense)
    with ExitStack() as stack:
        for stream in passes.streams:
            stack.enter_context(stream.open())
        yield Collector(calibration, passes, samplings)


@dataclass(frozen=True)
class _RowRequest:
    """A description of the regression rows that are wanted from one layer.

    Attributes:
        subtract_bias: Whether to subtract the layer's bias from the targets.
        teacher_only: Whether to skip the batches for which the teacher gives no matching targets.
        columns: The indices of the features to keep, or None for all.
    """

    sampling: Sampling
    influence: Influence
    subtract_bias: bool = False
    teacher_only: bool = False
    columns: Tensor | None = None


@dataclass(frozen=True)
class Collector:
    """The builder of the regressions of one sweep, which is one pass over the layers to refit.

    The regressions must be requested in the order in which the model runs the layers.
    """

    calibration: Calibration
    passes: Passes
    samplings: Mapping[Site, Sampling]

    def collect_regression(
        self, site: Site, columns: Tensor | None = None, *, has_intercept: bool, subtract_bias: bool
    ) -> Regression:
        """Run the data up to the layer `site`, and return the regression that refits its weights.

        Args:
            columns: The indices of the features to use, or None for all.
            has_intercept: Whether the regression fits an intercept.
            subtract_bias: Whether the layer's bias stays as it is, and so is subtracted from the
                targets.
        """
        request = _RowRequest(
            self.samplings[site], self._influence(site), subtract_bias, columns=columns
        )
        moments, held_out, rectified = self._gather_moments(request)
        prior = site.adapter.matrix(site.module)
        prior = (prior if columns is None else take_rows(prior, columns)).to(moments.feature_mean)
        importance = self.output_weights(site).double().view(len(prior), 1, -1)
        mixing = request.influence.mixing
        return Regression(
            moments, prior, has_intercept, importance, held_out, rectified, mixing=mixing
        )

    def collect_pointwise(self, site: Site) -> Regression:
        """Return a convolution's regression with its taps taken as uncorrelated, which is cheap."""
        request = _RowRequest(self.samplings[site], self._influence(site))
        moments, _, _ = self._gather_moments(request)
        importance = self.output_weights(site).double().view(len(moments.feature_mean), 1, -1)
        return Regression.of_separate_taps(moments, site.matrix(), importance)

    def collect_restoration(self, sites: Sequence[Site], *, has_intercept: bool) -> Regression:
        """Return the regression that predicts the dense input of `sites` from their slim input.

        All of `sites` must read the same tensor, as attention's query, key and value layers do.
        """
        sampling = self.samplings[sites[0]]
        assert sampling.restoring
        influence = Influence.average([self._influence(site) for site in sites])
        moments, held_out, _ = self._gather_moments(_RowRequest(sampling, influence))
        like = moments.feature_mean
        prior = torch.eye(sampling.shape.features, dtype=like.dtype, device=like.device)[None]
        parts = [site.matrix().square() @ self._normalised_importance(site) for site in sites]
        importance = torch.stack(parts).double().sum(0)[:, None]
        return Regression(moments, prior, has_intercept, importance, held_out)

    def all_rows(self, site: Site) -> tuple[list[RegressionRows], list[RegressionRows]]:
        """Return the layer's fitted and held-out rows, for a fit that needs more than moments.

        Each list has one entry for each call of the layer on a batch, from all processes.
        """
        request = _RowRequest(self.samplings[site], self._influence(site), teacher_only=True)
        parts = self.calibration.processes.gather_lists(list(self._iterate_rows(request)))
        return [p for fitted, p in parts if fitted], [p for fitted, p in parts if not fitted]

    def output_weights(self, site: Site) -> Tensor:
        """Return the weight of each output channel of the layer in its regression's loss.

        That is the channel's measured influence on the model's output. If there is none, it is the
        squared gain of the BatchNorm that follows, or 1.
        """
        channels = self._influence(site).channels
        return site.gain().square() + 1e-12 if channels is None else channels

    def _normalised_importance(self, site: Site) -> Tensor:
        """Return the importance of each output channel of the layer, normalised to sum to one."""
        importance = self.output_weights(site)
        return (importance / importance.sum()).to(site.gain())

    def _influence(self, site: Site) -> Influence:
        """Return the measured influence of the layer's outputs, which may be empty."""
        return self.calibration.influence.get(site.name, Influence())

    def _gather_moments(
        self, request: _RowRequest
    ) -> tuple[Moments, RegressionRows | None, list[RegressionRows]]:
        """Run the batches up to the requested layer, and accumulate the moments of its regression.

        Returns:
            The moments of the fitted rows; the held-out rows, or None if there are none; and the
                fitted rows themselves if a ReLU follows and they are worth keeping, or else an
                empty list.

        Raises:
            DataError: No sample reaches the layer.
            ModelError: The layer's activations are not finite.
        """
        processes, name = self.calibration.processes, request.sampling.site.name
        keeping = self.passes.teacher is not None and request.sampling.shape.keeps_rows
        accumulator, held_out, rectified = Accumulator(), [], []
        for fitted, part in self._iterate_rows(request):
            if not fitted:
                held_out.append(part)
                continue
            accumulator.add(part)
            if keeping and part.slack is not None:
                rectified.append(part)
        held_out, rectified = map(processes.gather_lists, (held_out, rectified))
        if (moments := accumulator.moments(processes)) is None and request.sampling.site.routed:
            moments = _moments_for_unused_expert(request)
        if moments is None:
            raise DataError(
                f"No calibration sample reaches {name!r}. Pass data that does, or put the layer "
                "before it in `ignored_layers`."
            )
        if not is_finite(moments.centred.variances()) or not is_finite(moments.target_mean):
            raise ModelError(
                f"The activations at {name!r} hold NaN or infinity, or are too large to square. "
                "Check that the data is prepared as it was in training."
            )
        held_out_rows = RegressionRows.concatenate(held_out) if held_out else None
        del accumulator, held_out  # This lets the rows' memory be returned to the system.
        self.calibration.memory.heap.make_room(request.sampling.shape.working_bytes())
        return moments, held_out_rows, rectified

    def _iterate_rows(self, request: _RowRequest) -> Iterator[tuple[bool, RegressionRows]]:
        """Yield the requested layer's rows a batch at a time, as pairs (is fitted, rows).

        The flag is False for held-out rows.
        """
        sampling = request.sampling
        with self.passes.reading_layer(sampling):
            for number in sampling.shares:
                for part in self._rows_of_batch(request, number):
                    fitted = number < len(self.calibration.samples.fit)
                    yield fitted, part.double() if sampling.exact else part
        self.calibration.memory.heap.make_room(sampling.shape.working_bytes())

    def _rows_of_batch(self, request: _RowRequest, number: int) -> list[RegressionRows]:
        """Return the regression rows from batch `number`, one entry for each call of the layer."""
        samples = count_samples(self.calibration.samples[number])
        parts = []
        for slim, dense in self.passes.pair_calls(
            request.sampling, number, teacher_only=request.teacher_only
        ):
            if len(dense.rows):
                influence = request.influence.of_batch(number, samples, dense.positions.numel())
                if request.sampling.pointwise:
                    part = channel_rows(slim, dense, influence)
                else:
                    part = make_regression_rows(
                        slim, dense, influence, subtract_bias=request.subtract_bias
                    )
                parts.append(part if request.columns is None else part.on_features(request.columns))
        return parts


def _moments_for_unused_expert(request: _RowRequest) -> Moments:
    """Return artificial moments for an expert that no token reaches, which leave its weights as is.

    They are the moments of faint white noise as the input, with the layer's own outputs as targets.
    """
    site = request.sampling.site
    weights, bias = site.matrix(), site.adapter.intercept(site.module)
    gram = torch.diag_embed(torch.full_like(weights[..., 0], _UNUSED_EXPERT_VARIANCE))
    mean = torch.zeros_like(weights[:, :1])
    if bias is not None and not request.subtract_bias:
        mean += bias.view_as(mean)
    return Moments(
        GramForm(gram, _UNUSED_EXPERT_VARIANCE * weights), torch.zeros_like(gram[:, :1]), mean, 1
    )
