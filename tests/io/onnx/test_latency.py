import pytest

import tp_mtlasso as mtl
from tests.io.onnx.models import images, tokens


def test_files_take_turns_and_each_gets_its_least_time(convnet_file, monkeypatch):
    from tp_mtlasso.io.onnx import latency

    clock = iter([0, 5, 10, 12, 20, 23, 30, 39])  # 5 and 2 seconds, then 3 and 9
    monkeypatch.setattr(latency, "perf_counter", lambda: next(clock))
    assert mtl.onnx_latencies([convnet_file] * 2, images(2), repeats=2) == [3, 2]


def test_inputs_go_by_name_and_wrong_ones_are_refused(tagger_file):
    backwards = dict(reversed(tokens(2, 5).items()))
    assert len(mtl.onnx_latencies([tagger_file], backwards, repeats=1)) == 1
    with pytest.raises(mtl.FileError, match="cannot run"):
        mtl.onnx_latencies([tagger_file], images(2))
