import pytest
import torch
from torch import nn

import tp_mtlasso as mtl

IDS = torch.arange(12).view(3, 4)
SEGMENTS = (IDS % 4 > 1).long()


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.segments = nn.Embedding(12, 4), nn.Embedding(2, 4)

    def forward(self, input_ids, token_type_ids=None, answers=None):
        segments = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        logits = (self.words(input_ids) + self.segments(segments)).tanh().sum(1)
        loss = {} if answers is None else {"loss": nn.functional.cross_entropy(logits, answers)}
        return loss | {"logits": logits}


@pytest.fixture(scope="module")
def without_segments(tmp_path_factory):
    return mtl.export_onnx(Ranker(), {"input_ids": IDS}, tmp_path_factory.mktemp("onnx") / "m.onnx")


@pytest.mark.parametrize(
    "inputs",
    [
        {"input_ids": IDS, "token_type_ids": SEGMENTS},
        [{"input_ids": IDS, "token_type_ids": x} for x in (0 * IDS, SEGMENTS, 0 * IDS)],
        [({"input_ids": IDS, "token_type_ids": SEGMENTS}, torch.arange(3))],
        {"input_ids": IDS.tolist(), "token_type_ids": SEGMENTS.tolist()},
        [{"input_ids": IDS[0], "token_type_ids": SEGMENTS[0]}],
    ],
)
def test_a_file_fails_without_an_input_that_changes_the_output(without_segments, inputs):
    (reason,) = mtl.verify_onnx(without_segments, Ranker(), inputs, tolerance=0.5).reasons
    assert "does not take token_type_ids" in reason


def test_a_file_passes_without_entries_that_change_no_output(without_segments):
    inputs = {"input_ids": IDS, "token_type_ids": 0 * IDS, "answers": torch.arange(3), "id": IDS}
    assert mtl.verify_onnx(without_segments, Ranker(), inputs, tolerance=1e-5)
