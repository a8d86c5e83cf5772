"""What a step could not reach, and why."""

from collections import Counter
from typing import Any

import numpy as np
from torch import nn

from tp_mtlasso.graph.grouping import OUTPUTS
from tp_mtlasso.reconstruction.candidates import Candidate
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.replacement.names import dense_name


def untouched(student: Student, best: Candidate) -> dict[str, str]:
    """A reason for each module with weights that was neither open to a cut nor refitted."""
    reasons = _reasons(student)
    reached = {port.name for layer in student.layers for port in layer.ports} | set(
        best.sweep.errors
    )
    covered = [*student.skipped, *(block.name for block in best.blocks)]
    found = {}
    for name, module in student.model.named_modules():
        own = dict(module.named_parameters(name, recurse=False))
        if not own or name in student.whole or reached & {name, *own}:
            continue
        if name == dense_name(name) and not any(f"{name}.".startswith(f"{x}.") for x in covered):
            found[name or type(module).__name__] = _reason(reasons, module, *own.values())
    return found


def out_of_reach(student: Student) -> dict[str, float]:
    """The shares of the dense model's MACs that no width, rank or block has a say in, by reason."""
    macs, reasons, shares = student.sizes.macs, _reasons(student), Counter[str]()
    movable = macs.inputs.any(1) | macs.outputs.any(1) | macs.inside.any(1) | (macs.when > 0)
    for item in np.flatnonzero(~movable & (macs.amounts > 0)):
        shares[_reason(reasons, student.sizes.owners[item])] += macs.amounts[item] / macs.total
    return {reason: float(share) for reason, share in shares.most_common()}


def _reasons(student: Student) -> dict[Any, str]:
    """By module and by parameter."""
    found: dict[Any, str] = {}
    named = dict([*student.trace.model.named_modules(), *student.trace.model.named_parameters()])
    for name, reason in student.skipped.items():
        if isinstance(part := named.get(name), nn.Module):
            found |= dict.fromkeys([*part.modules(), *part.parameters()], reason)
        found[part] = reason
    cuttable = {layer.name for layer in student.layers}
    for name, members in student.members.items():
        if name not in cuttable:
            found = dict.fromkeys(members, student.skipped.get(name, OUTPUTS)) | found
    found.pop(None, None)
    return found


def _reason(reasons: dict[Any, str], owner: Any, *parameters: Any) -> str:
    known = (reasons[part] for part in (owner, *parameters) if part in reasons)
    return next(known, f"no cut of a hidden layer reaches this {type(owner).__name__}")
