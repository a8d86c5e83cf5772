import pytest
import torch
import transformers as hf
from torch import nn

import tp_mtlasso as mtl
from tests.networks import parameters
from tests.structure.graph.toys import distance, prune
from tests.zoo import instances as zoo
from tests.zoo.catalogue import as_if_trained, text

SIZES = {"vocab_size": zoo.VOCABULARY, "hidden_size": 24, "intermediate_size": 32}
SIZES |= {"num_hidden_layers": 3, "num_attention_heads": 6, "pad_token_id": 0, "eos_token_id": None}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_key_value_heads=2)),
    "qwen": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**SIZES, num_key_value_heads=6)),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**SIZES)),
}
ALL_CUTS = {"prune_num_heads": True, "prune_blocks": True, "prune_hidden_size": True}


@pytest.mark.parametrize("name", MODELS)
def test_from_pretrained_opens_what_a_budget_leaves(name, tmp_path):
    model = as_if_trained(MODELS[name](), None)
    dense, _ = prune(model, text, pruning_ratio=None, target_params=0.6, stock=True, **ALL_CUTS)
    assert 0.45 < parameters(model) / parameters(dense) <= 0.6
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    ids = text(4)["input_ids"]
    assert distance(loaded, model, ids) < 1e-6
    for cache in ("dynamic", "static") if name != "bert" else ():
        options = {"max_new_tokens": 4, "do_sample": False}
        found = loaded.generate(ids, cache_implementation=cache, **options)
        assert found.equal(loaded.generate(ids, use_cache=False, **options))


def test_an_even_cut_of_heads_is_written_to_a_config_that_has_a_head_size():
    prune(model := MODELS["qwen"](), text, prune_num_heads=True)
    assert mtl.update_config(model)
    config = model.config
    assert (config.num_attention_heads, config.num_key_value_heads, config.head_dim) == (3, 3, 4)


def test_a_list_of_widths_is_written_layer_by_layer():
    sizes = {
        "hidden_size_per_layer_input": 1,
        "vocab_size_per_layer_input": zoo.VOCABULARY,
        "laurel_rank": 1,
    }
    sizes |= {"num_kv_shared_layers": 0, "head_dim": 4, "activation_sparsity_pattern": [0.0] * 3}
    model = hf.Gemma3nForCausalLM(hf.Gemma3nTextConfig(**SIZES, **sizes, num_key_value_heads=2))
    prune(
        model, text, pruning_ratio=0.0, pruning_ratio_dict={model.model.layers[1].mlp.up_proj: 0.5}
    )
    assert mtl.update_config(model) and model.config.intermediate_size == [32, 16, 32]


def test_stock_is_refused_where_no_config_could_follow():
    with pytest.raises(mtl.ArgumentError, match="no transformers model"):
        prune(nn.Linear(2, 2), lambda count: torch.randn(count, 2), stock=True)
    with pytest.raises(mtl.ArgumentError, match="has factors"):
        prune(MODELS["bert"](), text, pruning_ratio=None, stock=True, factorize=True)


@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
@pytest.mark.parametrize(("dense", "slim"), [(1024, (512, 768)), (160, (96, 128))])
def test_a_generators_widths_are_whole_blocks_of_the_quantised_formats(dense, slim):
    sizes = SIZES | {"intermediate_size": dense, "num_hidden_layers": 1}
    prune(
        model := hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)), text, pruning_ratio=0.3, stock=True
    )
    assert model.config.intermediate_size in slim
