"""The list of tasks, and look-ups in it."""

from collections.abc import Sequence

from tp_mtlasso.model.metrics.criterion import Criterion, Quality
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.outputs.description import OutputInfo, TaskName
from tp_mtlasso.model.tasks.base import SIGNAL_ERROR, BaseTask, Clues
from tp_mtlasso.model.tasks.classes import Classes
from tp_mtlasso.model.tasks.detections import Detections
from tp_mtlasso.model.tasks.embeddings import Embeddings
from tp_mtlasso.model.tasks.language.answers import Answers
from tp_mtlasso.model.tasks.language.generation import Generation
from tp_mtlasso.model.tasks.language.next_token import NextToken
from tp_mtlasso.model.tasks.language.ranking import Ranking
from tp_mtlasso.model.tasks.language.transcripts import Transcripts
from tp_mtlasso.model.tasks.multilabel import MultiLabel
from tp_mtlasso.model.tasks.regression import RegressionTask
from tp_mtlasso.model.tasks.tagging import Tagging
from tp_mtlasso.model.tasks.unknown import Unknown

# The first class that applies to an output is its main task. Later ones add their measures.
TASKS: tuple[type[BaseTask], ...] = (
    Classes,
    MultiLabel,
    NextToken,
    Embeddings,
    RegressionTask,
    Unknown,
    Tagging,
    Generation,
    Ranking,
    Answers,
    Transcripts,
    Detections,
)


def recognise_task(clues: Clues) -> TaskName | None:
    """Return the name of the first task that recognises the model as its own, if any does."""
    return next((task.name for task in TASKS if task.recognises(clues)), None)


def find_tasks(info: OutputInfo) -> list[BaseTask]:
    """Return every task that judges the output which `info` describes, the main one first."""
    return [task(info) for task in TASKS if task.applies_to(info)]


def find_main_task(info: OutputInfo) -> BaseTask:
    """Return the task that gives an output its loss and its basic measures."""
    return find_tasks(info)[0]


def find_criterion(task_name: TaskName | None, measure: Measure) -> Criterion:
    """Return the limits and wording for `measure`: the named task's own, or else another task's."""
    tasks = sorted(TASKS, key=lambda task: task.name != task_name)
    return next(c for task in tasks for c in task.criteria if c.name == measure.name)


def measure_strain(
    task_name: TaskName | None, measure: Measure, signal_error: float, quality: Quality
) -> float:
    """Return the share of a grade's allowance that a deciding measure or a signal error uses."""
    signal = Measure(SIGNAL_ERROR.name, signal_error, signal_error, signal_error)
    by_measure = find_criterion(task_name, measure).measure_strain(measure, quality)
    return max(by_measure, SIGNAL_ERROR.measure_strain(signal, quality))


def find_task_doubts(measures: Sequence[Measure]) -> list[str]:
    """Return each task's reasons why `measures` cannot show closeness, without repeats."""
    return list(dict.fromkeys(doubt for task in TASKS for doubt in task.find_doubts(measures)))
