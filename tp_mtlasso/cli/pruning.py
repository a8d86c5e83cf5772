"""The middle of `prune`: reading the data, and taking the pruner's step on it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.api.labels.fingerprints import FittedSamples
from tp_mtlasso.cli.common import (
    choose_cuts,
    make_request,
    print_status,
    printing_progress,
    samples_of,
)
from tp_mtlasso.cli.labels import PruningData, read_data
from tp_mtlasso.cli.options import PruneOptions
from tp_mtlasso.cli.ranks import Team
from tp_mtlasso.cli.surplus import Surplus
from tp_mtlasso.errors import first_line
from tp_mtlasso.io.sources.inputs.base import Inputs
from tp_mtlasso.io.sources.inputs.samples import repeat_median_sample
from tp_mtlasso.io.sources.source import Source
from tp_mtlasso.io.sources.tuning import TUNING
from tp_mtlasso.model.state import named_state
from tp_mtlasso.utils.fingerprint import fingerprint


@dataclass(frozen=True)
class Pruned:
    """A step that has been taken, with what is needed to write and check its result.

    Attributes:
        example: The batch on which the model was traced and timed.
        held_out: This rank's validation batches.
        record: The samples that the model was fitted or trained on, in this run or an earlier one.
    """

    pruner: mtl.MultiTaskLassoPruner
    report: mtl.PruningReport
    data: PruningData
    example: Any
    held_out: list[Any]
    record: FittedSamples


def prune_source(
    source: Source,
    options: PruneOptions,
    keywords: dict[str, Any],
    team: Team,
    start_journal: Callable[[str], None],
) -> Pruned:
    """Read the data, and prune the model in place.

    Args:
        keywords: The pruner's keywords that stand for the options.
        start_journal: Is called before the step with a text that tells this run from any other.
    """
    inputs = source.inputs
    _move_to_device(source.model, options.device)
    data = read_data(source, options)
    parts = data.divide(options.seed, chooses_by_verdict="quality" in keywords)
    shares = (team.take_share(samples_of(part)) for part in parts)
    fitted, held_out, test = (inputs.batch(share) if share else [] for share in shares)
    surplus = Surplus(
        data.rest, _limit_surplus(inputs, options), [*chain(*parts[1:]), *data.labelled]
    )
    example = repeat_median_sample(samples_of(data.examples), options.batch_size)
    with team.working_together(options.device):
        pruner = mtl.MultiTaskLassoPruner(
            source.model,
            example,
            calibration=chain(fitted, surplus.iterate_batches(inputs, team)),
            validation=held_out,
            test=test or None,
            task=data.task,
            evaluate=data.search.score_cautiously if data.search else None,
            progress=team.rank == 0,
            **keywords,
        )
        record = FittedSamples.of(samples_of(parts[0]), options.seed, options.length)
        earlier = FittedSamples.read(Path(options.model))
        others = surplus.fingerprints.union(earlier.fingerprints if earlier else ())
        record = replace(record, fingerprints=record.fingerprints | others)
        start_journal(_describe_run(source.model, options, record, team))
        if keywords.keys() & {"speedup", "quality"} and options.device != "cpu":
            print_status(f"Speed is measured on the CPU. Only pruning uses {options.device}.")
        print_status("Pruning")
        # The report repeats the step's warnings, so they are not shown as they occur.
        with (
            warnings.catch_warnings(action="ignore", category=mtl.MTLassoWarning),
            printing_progress(),
        ):
            # The scores of the search chose the model, so they flatter it and are not reported.
            report = replace(pruner.step(), score_before=None, score_after=None)
    return Pruned(pruner, report, data, example, held_out, record)


def make_pruner_keywords(options: PruneOptions) -> dict[str, Any]:
    """Translate the command's options into keyword arguments of `MultiTaskLassoPruner`.

    Raises:
        ArgumentError: There are several targets, or the options for recovery conflict.
    """
    targets = {
        "--quality": ("quality", options.quality),
        "--speedup": ("speedup", options.speedup),
        "--macs": ("target_macs", options.macs),
        "--params": ("target_params", options.params),
        "--tolerance": ("tolerance", options.tolerance),
        "--ratio": ("pruning_ratio", options.ratio),
        "--max-drop": ("max_drop", options.max_drop),
    }
    flags = [flag for flag, (_, value) in targets.items() if value is not None]
    if len(flags) > 1:
        raise mtl.ArgumentError(f"Pass one target, not {' and '.join(flags)}.")
    lengths = {"--minutes": options.minutes, "--steps": options.steps}
    lengths["--no-recover"] = None if options.recover else 0
    if len(given := [flag for flag, value in lengths.items() if value is not None]) > 1:
        raise mtl.ArgumentError(
            f"{' and '.join(given)} each set the length of recovery. Pass only one."
        )
    keyword, value = targets[flags[0]] if flags else ("quality", "close")
    return {
        keyword: value,
        **(choose_cuts(options.stock) if options.ratio is None else {}),
        "stock": options.stock,
        "int8": (keyword == "quality" and "auto") if options.int8 is None else options.int8,
        "threads": options.threads,
        "recover": options.steps or options.recover,
        "minutes": options.minutes,
        "ignored_layers": options.ignore,
        "seed": options.seed,
    }


def _limit_surplus(inputs: Inputs, options: PruneOptions) -> int:
    """Return how many more samples to read for recovery. With --samples there are none."""
    if not options.recover or options.samples is not None:
        return 0
    usual = inputs.default_count(make_request(options)) * TUNING.trained_per_usual_sample
    longer = max((options.minutes or 0) / TUNING.usual_recovery_minutes, 1)
    return round(usual * longer / inputs.reading_cost)


def _describe_run(
    model: nn.Module, options: PruneOptions, record: FittedSamples, team: Team
) -> str:
    """Return a text that changes with anything on which the step's choices or timings depend."""
    options = replace(options, force=False, fail_on="never")
    software = version("tp-mtlasso"), torch.backends.cpu.get_cpu_capability(), team.size
    return f"{options} {software} {fingerprint(named_state(model))} {sorted(record.fingerprints)}"


def _move_to_device(model: nn.Module, device: str) -> None:
    """Move `model` to `device`, or raise `ArgumentError` if that is unusable."""
    try:
        model.to(device)
    except (RuntimeError, AssertionError) as error:
        raise mtl.ArgumentError(
            f"--device {device} cannot be used ({first_line(error)})."
        ) from error
