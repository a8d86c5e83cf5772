import random
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from tests.stock import noise, tokens
from tests.trust.witness import random_states
from tp_mtlasso import DataError, MTLassoWarning
from tp_mtlasso.data.example import read_example
from tp_mtlasso.data.reading import Reader
from tp_mtlasso.data.signature import Signature

pytestmark = pytest.mark.filterwarnings("error::tp_mtlasso.MTLassoWarning")

X, IDS = noise(8, 3), tokens(8)


class Model(nn.Module):
    def forward(self, x, attention_mask=None):
        return x


def read(data, example=X[:1], batch_fn=None, what="calibration", seed=0):
    return Reader(Signature(Model()), read_example(example), batch_fn, seed).read(data, what)


FORMS = {
    "halves": X.chunk(2),
    "halves of an array": tuple(np.split(X.numpy(), 2)),
    "inputs and targets": (X, noise(8, 2)),
    "inputs and multi-hot labels": (X, (X > 0).long()),
    "a last batch that was squeezed": [X[:4], X[4:7], X[7]],
    "lists of numbers": X.tolist(),
    "batches as nested lists": [X[:5].tolist(), X[5:].tolist()],
    "a table": pd.DataFrame(X.numpy()),
    "a sparse matrix": X.to_sparse(),
}


@pytest.mark.parametrize("form", FORMS)
def test_all_inputs_are_read_and_nothing_else(form):
    assert torch.cat(read(FORMS[form])).equal(X)


@pytest.mark.parametrize("pair", [tuple, list])
def test_a_pair_that_may_hold_targets_is_warned_of(pair):
    with pytest.warns(MTLassoWarning, match="two batches"):
        read(pair((X, 2 * X)))


def test_a_loader_may_reuse_its_memory():
    def loader(memory):
        yield from (memory.copy_(half) for half in X.chunk(2))

    assert torch.cat(read(loader(torch.empty(4, 3)))).equal(X)


def test_arguments_that_are_no_tensors_come_from_the_example():
    batches = read(X.split(4), (X[:1], "fast"))
    assert [(len(x), mode) for x, mode in batches] == [(4, "fast")] * 2


def test_a_pair_fills_the_keywords_of_a_dict():
    [batch] = read((IDS, IDS > 3), {"x": IDS, "attention_mask": IDS > 3})
    assert batch["attention_mask"].equal(IDS > 3)


def test_a_named_tuple_stays_one():
    class Inputs(NamedTuple):
        values: torch.Tensor
        ids: torch.Tensor

    [batch] = read([[X, IDS, "label"]], Inputs(X, IDS))
    assert batch.ids.equal(IDS)


def test_nested_keys_are_matched_by_name():
    [(batch,)] = read([({"ids": IDS, "values": X.double()},)], ({"values": X, "ids": IDS},))
    assert (batch["ids"].dtype, batch["values"].dtype) == (torch.long, torch.float32)


def test_a_samples_plain_number_becomes_a_tensor():
    batches = read([(x, i) for i, x in enumerate(X)], (X, torch.zeros(8, dtype=torch.long)))
    assert torch.cat([step for _, step in batches]).tolist() == list(range(8))


@pytest.mark.parametrize("dtype", [torch.long, torch.bool, torch.float32])
def test_a_mask_that_the_example_lacks_is_kept(dtype):
    [batch] = read([{"x": IDS, "attention_mask": (IDS > 3).to(dtype)}], IDS)
    assert batch["attention_mask"].bool().equal(IDS > 3)


def test_torchs_own_kind_of_mask_is_kept_too():
    model, mask = (
        nn.TransformerEncoderLayer(3, 1),
        torch.zeros(8, 1).masked_fill(X[:, :1] > 0, -torch.inf),
    )
    data = [{"src": X[:, None], "src_key_padding_mask": mask}]
    [batch] = Reader(Signature(model), X[:1, None], None, 0).read(data, "calibration")
    assert batch["src_key_padding_mask"].equal(mask)


PADDED = (torch.arange(IDS.shape[1]) <= torch.arange(8)[:, None]).long()
SORTED_LABELS = (torch.arange(8) > 3).long()


@pytest.mark.parametrize("dataset", [False, True])
def test_a_mask_that_has_no_name_is_not_dropped_in_silence(dataset):
    def data(*columns):
        return torch.utils.data.TensorDataset(*columns) if dataset else [columns]

    with pytest.warns(MTLassoWarning, match="padding mask.*'attention_mask'"):
        read(data(IDS, PADDED, SORTED_LABELS), IDS)
    assert read(data(IDS, PADDED, SORTED_LABELS), (IDS, PADDED))[0][1][0].equal(PADDED[0])
    assert torch.cat(read(data(IDS, IDS, SORTED_LABELS), IDS)).equal(IDS)


def test_an_additive_mask_may_be_infinite():
    mask = torch.zeros(8, 3).masked_fill(X > 0, -torch.inf)
    assert read((X, mask), (X, mask))[0][1].equal(mask)


def test_batch_fn_picks_the_inputs():
    assert read([("name", X)], batch_fn=lambda item: item[1])[0].equal(X)


def test_integers_are_never_wrapped_round():
    with pytest.raises(DataError, match="cannot hold"):
        read(IDS + 250, IDS.byte())


def test_unpadded_sentences_are_refused_with_the_remedy():
    with pytest.raises(DataError, match="padding=True"):
        read({"x": [[1, 2, 3], [4, 5]]}, {"x": IDS})


def test_random_data_follows_the_seed_and_differs_between_fit_and_validation():
    def drawn(**options):
        row = ([random.random(), np.random.rand(), torch.rand(()).item()] for _ in range(1))
        return read(row, **options)[0]

    states, first = random_states(), drawn()
    assert random_states() == states
    random.random(), np.random.rand(), torch.rand(())
    assert drawn().equal(first)
    assert (drawn(seed=1) != first).all()
    assert (drawn(what="validation") != first).all()
