import torch

from tp_mtlasso.io.onnx.usage import find_unused_parameters


def test_a_parameter_is_used_only_if_its_values_reach_an_output():
    names = ["detached", "index", "in_place", "number", "shape", "discarded", "idle"]
    p = {name: torch.randn(3) for name in names}

    def forward():
        hidden = torch.zeros_like(p["shape"])
        hidden[1:].add_(p["in_place"][1:])
        hidden * p["discarded"]
        return {
            "y": (hidden + p["detached"].detach())[p["index"].argsort()] * p["number"][0].item()
        }

    assert find_unused_parameters(p, forward) == ["shape", "discarded", "idle"]
