"""The parts of a model that a pruning step could not cut, and the reasons."""

from collections import Counter
from typing import Any

import numpy as np
from torch import nn

from tp_mtlasso.compression.reconstruction.candidates import Candidate
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.model.replacement.names import dense_name
from tp_mtlasso.structure.graph.grouping import OUTPUTS


def find_untouched_modules(student: Student, best: Candidate) -> dict[str, str]:
    """Return, by name, why each module with weights was neither open to a cut nor refitted.

    Modules that are already reported as skipped, or that are in a removed block, are left out.
    """
    reasons = _collect_reasons(student)
    reached = {port.name for layer in student.layers for port in layer.ports} | set(
        best.sweep.errors
    )
    covered = [*student.skipped, *(block.name for block in best.blocks)]
    by_name = {}
    for name, module in student.model.named_modules():
        parameters = dict(module.named_parameters(name, recurse=False))
        if not parameters or name in student.intact_reasons or reached & {name, *parameters}:
            continue
        if name == dense_name(name) and not any(f"{name}.".startswith(f"{x}.") for x in covered):
            by_name[name or type(module).__name__] = _look_up_reason(
                reasons, module, *parameters.values()
            )
    return by_name


def find_unprunable_macs(student: Student) -> dict[str, float]:
    """Return the shares of the dense MACs that no cut can reduce, by reason, largest first."""
    macs, reasons, shares = student.sizes.macs, _collect_reasons(student), Counter[str]()
    movable = macs.inputs.any(1) | macs.outputs.any(1) | macs.inside.any(1) | (macs.when > 0)
    for item in np.flatnonzero(~movable & (macs.amounts > 0)):
        shares[_look_up_reason(reasons, student.sizes.owners[item])] += (
            macs.amounts[item] / macs.total
        )
    return {reason: float(share) for reason, share in shares.most_common()}


def _collect_reasons(student: Student) -> dict[Any, str]:
    """Return a map from each module and parameter that cannot be cut to the reason."""
    reasons: dict[Any, str] = {}
    named = dict([*student.trace.model.named_modules(), *student.trace.model.named_parameters()])
    for name, reason in student.skipped.items():
        if isinstance(part := named.get(name), nn.Module):
            reasons |= dict.fromkeys([*part.modules(), *part.parameters()], reason)
        reasons[part] = reason
    cuttable = {layer.name for layer in student.layers}
    for name, members in student.members.items():
        if name not in cuttable:
            reasons = dict.fromkeys(members, student.skipped.get(name, OUTPUTS)) | reasons
    reasons.pop(None, None)
    return reasons


def _look_up_reason(reasons: dict[Any, str], owner: Any, *parameters: Any) -> str:
    """Return the entry of `reasons` for a module or else its parameters, or a generic reason."""
    if owner is None:
        return "it is a product of two activations, which has no weights to cut"
    known = (reasons[part] for part in (owner, *parameters) if part in reasons)
    return next(known, f"no cut of a hidden layer reaches this {type(owner).__name__}")
