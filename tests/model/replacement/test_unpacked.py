import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import tp_mtlasso as mtl
from tests.networks import parameters
from tests.structure.graph.toys import Net, distance, prune, sequences
from tests.zoo import instances as zoo
from tests.zoo.catalogue import as_if_trained, text
from tp_mtlasso.model.replacement.attention import Attention

HEADS = {"pruning_ratio": 0.0, "prune_num_heads": True, "head_pruning_ratio": 0.5}


def reloaded(pruner, dense, example, folder):
    return mtl.load(copy.deepcopy(dense), mtl.save(pruner, folder / "slim"), example)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_gives_what_torchs_own_does(batch_first, need_weights):
    stock = nn.MultiheadAttention(8, 2, batch_first=batch_first)
    q, k, v = (torch.randn(3, n, 8).transpose(0, 1 - batch_first) for n in (4, 5, 5))
    padding = torch.arange(5) >= torch.tensor([[5], [3], [2]])
    pairs = torch.rand(6, 4, 5) * torch.arange(5) > 2
    for masks in (
        {},
        {"key_padding_mask": padding, "attn_mask": pairs},
        {"attn_mask": torch.randn(4, 5)},
    ):
        found, expected = (
            m(q, k, v, need_weights=need_weights, **masks)
            for m in (Attention(copy.deepcopy(stock)), stock)
        )
        torch.testing.assert_close(found, expected)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 8, batch_first=True), 2).eval()


def padded(count):
    mask = torch.arange(6) >= torch.randint(3, 7, (count, 1))
    return {"src": torch.randn(count, 6, 16), "src_key_padding_mask": mask}


@pytest.mark.slow
def test_multihead_attention_loses_heads_and_still_saves_exports_and_takes_masks(tmp_path):
    model = encoder()
    for layer in model.layers:
        layer.self_attn.out_proj.weight.data.view(16, 4, 4)[:, ::2] = 0
    dense, x = copy.deepcopy(model), padded(8)
    pruner = mtl.MultiTaskLassoPruner(model, padded(2), calibration=padded(128), **HEADS)
    pruner.step()
    assert [layer.self_attn.num_heads for layer in model.layers] == [2, 2]
    assert distance(model, dense, x["src"]) < 1e-3
    assert distance(reloaded(pruner, dense, padded(2), tmp_path), model, x) == 0
    path = mtl.export_onnx(model, x["src"], tmp_path / "slim.onnx")
    assert mtl.verify_onnx(path, dense, x["src"], tolerance=1e-3)


def test_attention_that_keeps_its_heads_is_torchs_own_again():
    attention = (model := encoder().bfloat16()).layers[0].self_attn
    keys = list(model.state_dict())
    prune(model, lambda count: padded(count)["src"], prune_num_heads=True, head_pruning_ratio=0)
    assert model.layers[0].self_attn is attention and list(model.state_dict()) == keys
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.bfloat16, True)}


def every_step(net, x):
    return net.head(net.rnn(net.first(x).relu())[0])


def last_states(net, x):
    lengths = (x[:, :, 0] > -1).sum(1).clamp(min=1)
    packed = pack_padded_sequence(net.first(x).relu(), lengths, True, enforce_sorted=False)
    return net.head(pad_packed_sequence(net.rnn(packed)[0], True)[0].sum(1))


class Recurrent(Net):
    def from_own_state(self, x):
        start = torch.zeros(2, len(x), self.hidden_size)
        self.rnn.flatten_parameters()
        return self.head(self.rnn(self.first(x).relu(), (start, start))[0][:, -1])


@pytest.mark.parametrize(
    ("kind", "both_ways", "wiring"),
    [
        (nn.LSTM, True, every_step),
        (nn.GRU, True, last_states),
        (nn.GRU, False, every_step),
        (nn.LSTM, False, Recurrent.from_own_state),
    ],
)
def test_stacked_recurrent_layers_lose_their_own_idle_units_and_inputs(
    kind, both_ways, wiring, tmp_path
):
    rnn = kind(10, 8, 2, batch_first=True, bidirectional=both_ways)
    model = Recurrent(
        wiring, first=nn.Linear(6, 10), rnn=rnn, head=nn.Linear(8 * (1 + both_ways), 3)
    )
    model.hidden_size = 8
    for (
        name,
        weight,
    ) in rnn.named_parameters():  # the first layer's even units, and the second's odd
        if name.startswith("weight"):
            weight.data[:, int(name.startswith("weight_hh_l1")) :: 2] = 0
    model.head.weight.data[:, 1::2] = 0
    dense = copy.deepcopy(model)
    pruner = mtl.MultiTaskLassoPruner(
        model, sequences(2), calibration=sequences(128), pruning_ratio=0.5
    )
    pruner.step()
    assert model.rnn is rnn and (rnn.input_size, rnn.hidden_size) == (5, 4)
    assert distance(model, dense, x := sequences(8)) < 1e-3
    assert distance(reloaded(pruner, dense, x, tmp_path), model, x) == 0


def test_a_budget_keeps_a_recurrent_layers_widths_equal_and_is_met():
    model = Net(
        every_step,
        first=nn.Linear(6, 10),
        rnn=nn.GRU(10, 12, 2, batch_first=True),
        head=nn.Linear(12, 3),
    )
    dense, _ = prune(model, sequences, pruning_ratio=None, target_params=0.5)
    assert type(model.rnn) is nn.GRU and 0.4 < parameters(model) / parameters(dense) <= 0.5


def test_a_recurrent_layer_that_makes_the_outputs_stays_with_its_reason():
    model = Net(lambda net, x: net.rnn(x)[0], rnn=nn.LSTM(6, 8, 2, batch_first=True))
    _, report = prune(model, sequences)
    assert model.rnn.hidden_size == 8 and "one of them cannot be cut" in str(report)


def test_the_macs_of_what_stays_packed_are_counted_all_the_same():
    def macs(model, inputs, ignored):
        return prune(model, inputs, pruning_ratio=0.0, ignored_layers=ignored)[1].macs_before

    net = Net(
        every_step,
        first=nn.Linear(6, 10),
        rnn=nn.LSTM(10, 8, batch_first=True),
        head=nn.Linear(8, 3),
    )
    assert macs(net, sequences, ["rnn"]) == macs(net, sequences, []) == 5 * (60 + 32 * 18 + 24)
    assert macs(mixture(), text, ["*.experts"]) == macs(mixture(), text, [])


def mixture():
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_local_experts": 4,
    }
    config = hf.MixtralConfig(
        vocab_size=zoo.VOCABULARY,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.3,
        **sizes,
    )
    model = hf.MixtralForCausalLM(config).eval()
    for layer in model.model.layers:
        for number, down in enumerate(layer.mlp.experts.down_proj.data):
            down[:, number % 2 :: 2] = 0
    return model


@pytest.mark.slow
def test_each_stacked_expert_loses_its_own_idle_neurons(tmp_path):
    dense, _ = prune(model := mixture(), text, samples=256)
    assert model.model.layers[1].mlp.experts.down_proj.shape == (4, 16, 8)
    assert distance(model, dense, x := text(8)["input_ids"]) < 1e-3 and mtl.update_config(model)
    model.save_pretrained(tmp_path)
    assert distance(type(model).from_pretrained(tmp_path), model, x) < 1e-6
    assert mtl.verify_onnx(mtl.export_onnx(model, x, tmp_path / "m.onnx"), dense, x, tolerance=1e-3)


def test_an_expert_that_few_tokens_reach_is_left_and_the_model_still_saves(tmp_path):
    model = mixture()
    model.model.embed_tokens.weight.data[:, 0] = 3
    model.model.layers[0].mlp.gate.weight.data[2, 0] = -30
    dense, x = copy.deepcopy(model), text(8)["input_ids"]
    pruner = mtl.MultiTaskLassoPruner(model, text(2), calibration=text(256), pruning_ratio=0.5)
    assert "were routed" in pruner.step().skipped["model.layers.0.mlp.experts.separate.2.gate"]
    assert [e["down"].in_features for e in model.model.layers[0].mlp.experts.separate] == [
        8,
        8,
        16,
        8,
    ]
    assert distance(model, dense, x) < 1e-3
    assert distance(reloaded(pruner, dense, x, tmp_path), model, x) == 0


def test_separate_experts_are_fitted_on_their_own_tokens():
    def route(net, x):
        tokens = x.flatten(0, 1)
        total = torch.zeros_like(tokens)
        for side, expert in zip((1, -1), net.experts, strict=True):
            rows = (side * tokens[:, 0] > 0).nonzero()[:, 0]
            total = total.index_add(0, rows, expert(tokens[rows]))
        return total.view_as(x)

    experts = [nn.Sequential(nn.Linear(6, 8, False), nn.ReLU(), nn.Linear(8, 6)) for _ in range(2)]
    for side, expert in zip((1, -1), experts, strict=True):  # large, but never active on its side
        expert[0].weight.data[:4] = -5 * side * torch.eye(6)[0]
    dense, _ = prune(model := Net(route, experts=nn.ModuleList(experts)), sequences)
    assert experts[0][0].out_features == 4 and distance(model, dense, sequences(8)) < 1e-3


SIZES = {
    "vocab_size": zoo.VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
ATTENDING = {
    "phi3": lambda: hf.Phi3ForCausalLM(hf.Phi3Config(**SIZES, num_key_value_heads=4)),
    "phi3, grouped": lambda: hf.Phi3ForCausalLM(hf.Phi3Config(**SIZES, num_key_value_heads=2)),
    "a norm for each head": lambda: hf.CohereForCausalLM(
        hf.CohereConfig(**SIZES, use_qk_norm=True)
    ),
    "one norm for all": lambda: hf.Qwen3ForCausalLM(
        hf.Qwen3Config(**SIZES, num_key_value_heads=2, head_dim=8)
    ),
    "t5": lambda: hf.T5EncoderModel(
        hf.T5Config(
            vocab_size=zoo.VOCABULARY, d_model=32, d_kv=8, d_ff=16, num_layers=2, num_heads=4
        )
    ),
}


@pytest.mark.parametrize("name", ATTENDING)
def test_idle_heads_go_from_every_kind_of_attention(name, tmp_path):
    model, x = as_if_trained(ATTENDING[name](), None), text(8)["input_ids"]
    projections = [m for n, m in model.named_modules() if n.endswith((".o_proj", ".o"))]
    for projection in projections:
        projection.weight.data.view(32, 4, 8)[:, ::2] = 0
    dense = copy.deepcopy(model)
    pruner = mtl.MultiTaskLassoPruner(model, text(2), calibration=text(128), **HEADS)
    pruner.step()
    assert [projection.in_features for projection in projections] == [16, 16]
    assert distance(model, dense, x) < 1e-3
    assert distance(reloaded(pruner, dense, x, tmp_path), copy.deepcopy(model), x) == 0
