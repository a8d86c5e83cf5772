"""Pairs of texts, and short ways to a verdict, for the tests of the language tasks."""

import warnings

import torch
from torch.nn.utils.rnn import pad_sequence

import tp_mtlasso as mtl
from tp_mtlasso.compression.report.verdict import Verdict
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.comparison.agreement import Agreement
from tp_mtlasso.model.comparison.distance import OutputError
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.registry import find_task_doubts
from tp_mtlasso.model.tasks.schema import OutputSchema

CLS, SEP = 1, 2
CONTEXT = 5  # Each pair is [CLS], three tokens, [SEP], a second text from here on, and [SEP].
SIZES = {"vocab_size": 99, "hidden_size": 16, "intermediate_size": 48, "initializer_range": 0.3}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def make_pairs(queries, *, types=True):
    """Return a padded batch, in which equal numbers in `queries` give equal first texts."""

    def draw(count, seed):
        return torch.randint(
            3, 99, (count,), generator=torch.Generator().manual_seed(seed)
        ).tolist()

    rows = [
        torch.tensor([CLS, *draw(3, query), SEP, *draw(6 + number % 5, 1000 + number), SEP])
        for number, query in enumerate(queries)
    ]
    ids = pad_sequence(rows, batch_first=True)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    second = (torch.arange(ids.shape[1]) >= CONTEXT) & (ids != 0)
    return batch | {"token_type_ids": second.long()} if types else batch


@torch.no_grad()
def describe(model, batch, stated=None, forward_fn=None):
    run = Runner(model, forward_fn)
    return OutputSchema.of(run, batch, Padding.of(run, [batch]), stated)


@torch.no_grad()
def judge(schema, slim, dense, batch):
    """Return the verdict on two outputs, and its measures by name."""
    error = OutputError(schema)
    error.add(slim, dense, batch)
    distance = error.distance()
    agreement = Agreement(schema, distance.worst_output)
    agreement.add(slim, dense, batch)
    measures = agreement.measures(distance, lambda part: [part])
    task, signal = schema.describe(distance.worst_output).task_name, distance.graded_signal_error
    doubts = find_task_doubts(measures)
    verdict = Verdict.of(task, measures, signal, 1, held_out=True, untried=(), doubts=doubts)
    return verdict, {measure.name: measure for measure in measures}


def prune(model, fitted, unseen, batch_size=32, **options):
    """Prune `model` in place, hard enough to change its answers, and return the verdict."""
    parts = zip(*(tensor.split(batch_size) for tensor in fitted.values()), strict=True)
    batches = [dict(zip(fitted, part, strict=True)) for part in parts]
    options = {"pruning_ratio": 0.5} | options
    pruner = mtl.MultiTaskLassoPruner(
        model, batches[0], calibration=batches, validation=[unseen], **options
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The slim model is badly damaged|The decoder's inputs")
        return pruner.step().verdict
