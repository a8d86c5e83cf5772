"""Each site's regression: the dense model's outputs there, on the slim model's inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.influence import Influence
from tp_mtlasso.calibration.passes import Passes
from tp_mtlasso.calibration.rows import channel_rows, rows_of
from tp_mtlasso.calibration.sampling import Sampling
from tp_mtlasso.calibration.teacher_outputs import TeacherOutputs
from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.errors import DataError, ModelError
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.regression.forms import GramForm, take_rows
from tp_mtlasso.regression.least_squares import Regression
from tp_mtlasso.regression.moments import Accumulator, Moments, Rows
from tp_mtlasso.sequential.streams import Stream

_FAINT = 1e-12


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
    """Without a `teacher`, each site's targets are its own outputs.

    `exact` takes every position, unweighted and in double precision. The sites in `restoring` are
    those whose `restoration` will be asked for, likewise for `pointwise`, and those in `rough` get
    few rows. `targets` gives each site another, whose outputs it is fitted to.
    """
    samplings = {
        site: Sampling(
            calibration, site, exact, site in restoring, site in rough, site in pointwise
        )
        for site in sites
    }
    fitted_to = {s: targets[site] if targets else site for site, s in samplings.items()}
    student = Stream(
        calibration.run, sites, edited=teacher is not None, bypassed=calibration.bypassed
    )
    dense = None if teacher is None else TeacherOutputs(teacher, fitted_to)
    passes = Passes(calibration, student, dense)
    with ExitStack() as stack:
        for stream in passes.streams:
            stack.enter_context(stream.open())
        yield Collector(calibration, passes, samplings)


@dataclass(frozen=True)
class _Request:
    """The rows that are wanted of one site."""

    sampling: Sampling
    influence: Influence
    less_bias: bool = False
    teacher_only: bool = False
    columns: Tensor | None = None  # of the features, if not all


@dataclass(frozen=True)
class Collector:
    """Poses the regressions of one sweep, which must be asked for in the schedule's order."""

    calibration: Calibration
    passes: Passes
    samplings: Mapping[Site, Sampling]

    def regression(
        self, site: Site, columns: Tensor | None = None, *, has_intercept: bool, less_bias: bool
    ) -> Regression:
        """With `less_bias`, the site's bias stays as it is and is taken off the targets."""
        request = _Request(self.samplings[site], self._influence(site), less_bias, columns=columns)
        moments, held_out, rectified = self._gathered(request)
        prior = site.adapter.matrix(site.module)
        prior = (prior if columns is None else take_rows(prior, columns)).to(moments.feature_mean)
        importance = self.importance(site).double().view(len(prior), 1, -1)
        return Regression(moments, prior, has_intercept, importance, held_out, rectified)

    def pointwise(self, site: Site) -> Regression:
        """A dense convolution as a pointwise layer, which has its outputs once for each tap.

        That is its regression if the taps are uncorrelated, in a Gram matrix of its channels alone.
        It has no intercept, since no bias could stand in for a tap that padding or a stride skips.
        """
        moments, _, _ = self._gathered(_Request(self.samplings[site], self._influence(site)))
        groups, _, inputs = moments.feature_mean.shape
        by_tap = site.matrix().to(moments.feature_mean).unflatten(1, (-1, inputs))
        prior, taps = by_tap.transpose(1, 2).flatten(2), by_tap.shape[1]
        gram = moments.centred.as_gram().gram
        moments = replace(
            moments, centred=GramForm(gram, gram @ prior), target_mean=moments.feature_mean @ prior
        )
        importance = self.importance(site).double().view(groups, 1, -1).repeat(1, 1, taps)
        return Regression(moments, prior, False, importance, taps=taps)

    def restoration(self, sites: Sequence[Site], *, has_intercept: bool) -> Regression:
        """The regression of the input that `sites` share in the dense model on that in the slim."""
        sampling = self.samplings[sites[0]]
        assert sampling.restoring
        influence = Influence.shared([self._influence(site) for site in sites])
        moments, held_out, _ = self._gathered(_Request(sampling, influence))
        like = moments.feature_mean
        prior = torch.eye(sampling.shape.features, dtype=like.dtype, device=like.device)[None]
        parts = [site.matrix().square() @ self._shares(site) for site in sites]
        importance = torch.stack(parts).double().sum(0)[:, None]
        return Regression(moments, prior, has_intercept, importance, held_out)

    def all_rows(self, site: Site) -> tuple[list[Rows], list[Rows]]:
        """The rows to fit and those held out, themselves, for a fit that moments cannot serve."""
        request = _Request(self.samplings[site], self._influence(site), teacher_only=True)
        parts = self.calibration.processes.chain(list(self._parts(request)))
        return [p for fitted, p in parts if fitted], [p for fitted, p in parts if not fitted]

    def importance(self, site: Site) -> Tensor:
        channels = self._influence(site).channels
        return site.gain().square() + 1e-12 if channels is None else channels

    def _shares(self, site: Site) -> Tensor:
        importance = self.importance(site)
        return (importance / importance.sum()).to(site.gain())

    def _influence(self, site: Site) -> Influence:
        return self.calibration.influence.get(site.name, Influence())

    def _gathered(self, request: _Request) -> tuple[Moments, Rows | None, list[Rows]]:
        """The moments, the held-out rows, and the fitted rows if they are worth keeping."""
        processes, name = self.calibration.processes, request.sampling.site.name
        keeping = self.passes.teacher is not None and request.sampling.shape.keeps_rows
        accumulator, held_out, rectified = Accumulator(), [], []
        for fitted, part in self._parts(request):
            if not fitted:
                held_out.append(part)
                continue
            accumulator.add(part)
            if keeping and part.slack is not None:
                rectified.append(part)
        held_out, rectified = map(processes.chain, (held_out, rectified))
        if (moments := accumulator.moments(processes)) is None and request.sampling.site.routed:
            moments = _unreached(request)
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
        held_out_rows = Rows.joined(held_out) if held_out else None
        del accumulator, held_out  # so that the batches' rows can be handed back to the system
        self.calibration.memory.heap.make_room(request.sampling.shape.working_bytes())
        return moments, held_out_rows, rectified

    def _parts(self, request: _Request) -> Iterator[tuple[bool, Rows]]:
        """The site's rows, a batch at a time, and whether they are to be fitted."""
        with self.passes.at(sampling := request.sampling):
            for number in sampling.shares:
                for part in self._of_batch(request, number):
                    fitted = number < len(self.calibration.samples.fit)
                    yield fitted, part.double() if sampling.exact else part
        self.calibration.memory.heap.make_room(sampling.shape.working_bytes())

    def _of_batch(self, request: _Request, number: int) -> list[Rows]:
        samples, parts = count_of(self.calibration.samples[number]), []
        for slim, dense in self.passes.calls(
            request.sampling, number, teacher_only=request.teacher_only
        ):
            if len(dense.rows):
                influence = request.influence.of_batch(number, samples, dense.positions.numel())
                if request.sampling.pointwise:
                    part = channel_rows(slim, dense, influence)
                else:
                    part = rows_of(slim, dense, influence, less_bias=request.less_bias)
                parts.append(part if request.columns is None else part.on_features(request.columns))
        return parts


def _unreached(request: _Request) -> Moments:
    """For an expert that no token is routed to: faint noise, under which its weights stay."""
    site = request.sampling.site
    weights, bias = site.matrix(), site.adapter.bias(site.module)
    gram = torch.diag_embed(torch.full_like(weights[..., 0], _FAINT))
    mean = torch.zeros_like(weights[:, :1])
    if bias is not None and not request.less_bias:
        mean += bias.view_as(mean)
    return Moments(GramForm(gram, _FAINT * weights), torch.zeros_like(gram[:, :1]), mean, 1)
