"""A task is one class and one entry in the registry."""

from typing import get_args

import pytest
import torch

from tests.stock import noise
from tp_mtlasso.compression.report.verdict import Verdict
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.comparison.agreement import Agreement
from tp_mtlasso.model.comparison.distance import Distance
from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.tally import RowTally
from tp_mtlasso.model.outputs.description import OutputInfo, TaskName
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks import registry
from tp_mtlasso.model.tasks.base import BaseTask
from tp_mtlasso.model.tasks.schema import OutputSchema


@pytest.mark.parametrize("name", [*get_args(TaskName), None])
def test_each_name_selects_exactly_one_task(name):
    assert [task.name for task in registry.find_tasks(OutputInfo(name))] == [name]


def test_a_new_task_is_recognised_measured_graded_and_worded_by_its_class_alone(monkeypatch):
    class Signs(BaseTask):
        name = "signs"
        criteria = (Criterion("agreement", 0.8, 0.5, "keeps {value} of the signs", ".0%"),)

        @classmethod
        def recognises(cls, clues):
            return isinstance(clues.run.model, torch.nn.Softsign)

        def make_tallies(self):
            return [RowTally(lambda slim, dense: (slim * dense > 0).all(1))]

    monkeypatch.setattr(registry, "TASKS", (*registry.TASKS, Signs))
    dense = noise(100, 2)
    agreement = Agreement(OutputSchema.of(Runner(torch.nn.Softsign()), dense, Padding(), None), "")
    agreement.add(torch.cat([-dense[:30], dense[30:]]), dense, None)
    measures = agreement.measures(Distance(), lambda part: [part])
    verdict = Verdict.of("signs", measures, 0.0, 100, held_out=True, untried=())
    assert verdict.grade == "changed" and "it keeps 70% of the signs" in verdict.finding()
