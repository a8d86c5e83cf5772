import pytest
import torch
from torch import nn

from tp_mtlasso.utils.dispatch import kernels


@pytest.mark.parametrize("is_better", [True, False])
def test_the_setting_is_used_only_where_it_pays_and_comes_back(is_better, monkeypatch):
    monkeypatch.setattr(kernels, "_is_onednn_better", lambda: is_better)
    monkeypatch.setattr(kernels, "is_only_thread", lambda: True)
    before = torch.backends.mkldnn.matmul.fp32_precision
    with pytest.raises(KeyboardInterrupt), kernels.fastest_products(nn.Linear(512, 512)):
        assert (torch.backends.mkldnn.matmul.fp32_precision != before) == is_better
        raise KeyboardInterrupt
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_products_keep_their_precision_on_this_processor():
    layer, x = nn.Linear(768, 1024, bias=False), torch.randn(300, 768)
    exact = x.double() @ layer.weight.detach().double().T
    with kernels.fastest_products(layer), torch.no_grad():
        assert (layer(x) - exact).norm() < 1e-5 * exact.norm()
