import pytest
import torch
import transformers

import tp_mtlasso as mtl
from tests import stock

pytestmark = pytest.mark.filterwarnings("ignore:The output error is")

IDS = {"input_ids": stock.tokens(32)}


def bert():
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=11, dim=16, hidden_dim=32, n_heads=2, n_layers=2
    )
    return transformers.DistilBertForMaskedLM(config).eval()


def test_with_even_widths_from_pretrained_gives_the_slim_model(tmp_path):
    model = bert()
    mtl.MultiTaskLassoPruner(model, IDS, calibration=IDS, pruning_ratio=0.5).step()
    assert mtl.update_config(model) and model.config.hidden_dim == 16
    model.save_pretrained(tmp_path)
    reopened = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    assert torch.equal(reopened(**IDS).logits, model(**IDS).logits)


@pytest.mark.parametrize("heads", [False, True])
def test_uneven_widths_or_fewer_heads_leave_the_config_alone(heads):
    model = bert()
    pins = {} if heads else {model.distilbert.transformer.layer[0].ffn.lin1: 0.25}
    mtl.MultiTaskLassoPruner(
        model,
        IDS,
        calibration=IDS,
        pruning_ratio=0.5,
        pruning_ratio_dict=pins,
        prune_num_heads=heads,
    ).step()
    assert not mtl.update_config(model) and model.config.hidden_dim == 32


def test_another_kind_of_model_is_refused():
    with pytest.raises(mtl.ArgumentError, match="transformers model"):
        mtl.update_config(stock.mlp())
