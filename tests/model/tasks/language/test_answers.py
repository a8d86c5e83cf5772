"""Extractive question answering is judged by its answers, and distilled over positions."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import tp_mtlasso as mtl
from tests.model.tasks.language.judging import CONTEXT, SIZES, describe, judge, make_pairs, prune
from tests.networks import mlp
from tests.stock import noise
from tp_mtlasso.api.file_checks import check_approximation

NAMES = "start_logits", "end_logits"


def reader():
    torch.manual_seed(0)
    config = hf.DistilBertConfig(
        vocab_size=99, dim=16, hidden_dim=48, n_layers=1, n_heads=2, initializer_range=0.3
    )
    return hf.DistilBertForQuestionAnswering(config).eval()


def answers(start, end, batch):
    """Try every span in each context, and the first token for "no answer"."""
    for row, ids in enumerate(batch["input_ids"].tolist()):
        stop = int(batch["attention_mask"][row].sum()) - 1
        spans = [(0, 0)] + [(i, j) for i in range(CONTEXT, stop) for j in range(i, stop)]
        i, j = max(spans, key=lambda span: start[row, span[0]] + end[row, span[1]])
        yield ids[i : j + 1] if i else []


def f1_and_exact(slim, dense, batch):
    both = zip(answers(*slim, batch), answers(*dense, batch), strict=True)
    pairs = [(a, b) for a, b in both if a or b]
    f1 = sum(2 * (Counter(a) & Counter(b)).total() / (len(a) + len(b)) for a, b in pairs)
    return pytest.approx([f1 / len(pairs), sum(a == b for a, b in pairs) / len(pairs)])


def named(logits):
    return dict(zip(NAMES, logits, strict=True))


@pytest.mark.parametrize("recover", [False, True])
def test_a_pruned_reader_is_judged_by_its_best_spans(recover):
    batch = make_pairs(range(136), types=False)
    unseen, fitted = ({n: t[s] for n, t in batch.items()} for s in (slice(40), slice(40, None)))
    slim = copy.deepcopy(dense := reader())
    verdict = prune(slim, fitted, unseen, recover=recover and 8)
    ours, theirs = (model(**unseen).to_tuple() for model in (slim, dense))
    assert verdict.task == "answers" and verdict.measures[1].value < 1
    assert [m.value for m in verdict.measures[1:]] == f1_and_exact(ours, theirs, unseen)


def test_a_plain_tuple_with_token_types_is_judged_alike_when_stated():
    batch = tuple((pairs := make_pairs(range(50))).values())
    model = hf.BertForQuestionAnswering(hf.BertConfig(**SIZES, return_dict=False)).eval()
    dense = noise(2, 50, 16)
    slim = dense + 0.5 * noise(2, 50, 16, seed=1)
    verdict, _ = judge(describe(model, batch, "answers"), tuple(slim), tuple(dense), batch)
    assert [m.value for m in verdict.measures[1:]] == f1_and_exact(slim, dense, pairs)


def test_positions_that_are_never_the_answer_do_not_lower_the_grade():
    batch = make_pairs(range(50), types=False)
    dense, slim = noise(2, 50, 16), noise(2, 50, 16, seed=1)
    for logits in (dense, slim):
        logits[0, :, 6] = logits[1, :, 8] = 9
    slim[:, :, 2] = slim[:, :, -1] = 20  # These are in the question, and padding or [SEP].
    schema = describe(reader(), batch)
    verdict, _ = judge(schema, named(slim), named(dense), batch)
    assert (verdict.grade, verdict.signal_error) == ("close", None)
    assert judge(schema, named(slim * torch.nan), named(dense), batch)[0].grade == "damaged"


def test_questions_without_answers_cannot_show_closeness():
    batch, logits = make_pairs(range(50), types=False), noise(2, 50, 16)
    logits[:, :, 0] = 9
    verdict, _ = judge(describe(reader(), batch), named(logits), named(logits), batch)
    assert verdict.grade == "changed" and "finds an answer" in verdict.doubts[0]


@pytest.mark.parametrize("name", NAMES)
def test_the_loss_is_that_of_a_softmax_over_the_real_positions(name):
    batch = make_pairs(range(6), types=False)
    schema, real = describe(reader(), batch), batch["attention_mask"].bool()
    dense, slim = noise(6, 16), (noise(6, 16, seed=1) + 50).requires_grad_()
    rows = (schema.to_rows(name, y, batch).values for y in (slim, dense))
    losses = schema.task_of(name).sum_losses(*rows, 1.0)
    expected = 0
    for ours, theirs in ((slim[i, kept], dense[i, kept]) for i, kept in enumerate(real)):
        divergence = F.kl_div(ours.log_softmax(0), theirs.softmax(0), reduction="sum")
        expected += torch.stack([(ours - theirs).var(correction=0) * len(ours), divergence])
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    found, wanted = (torch.autograd.grad(loss.sum(), slim)[0] for loss in (losses, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_an_onnx_file_is_judged_by_the_same_measure(tmp_path):
    batch, model = make_pairs(range(20), types=False), reader()
    mtl.export_onnx(model, batch, tmp_path / "model.onnx")
    check = check_approximation(tmp_path / "model.onnx", model, [batch], [batch])
    assert check.passed and "expected to lose 0.0 points" in check.finding


def test_a_model_without_two_logits_is_refused():
    with pytest.raises(mtl.ArgumentError, match="start and end logits"):
        describe(mlp(4, 8, 3), noise(20, 4), "answers")
