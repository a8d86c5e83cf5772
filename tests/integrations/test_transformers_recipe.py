import random
import subprocess
import sys

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import tp_mtlasso as mtl
from integrations import prune_transformers

pytestmark = pytest.mark.filterwarnings("ignore:The output error is")

WORDS = [f"w{i}" for i in range(30)]
SMALL = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"bos_token_id": None, "eos_token_id": None, "initializer_range": 0.2}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SMALL),
    "llama": lambda: transformers.LlamaConfig(**SMALL, intermediate_size=64, num_key_value_heads=2),
}


def arguments(kind, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]())
    model.to(torch.bfloat16 if kind == "llama" else torch.float32).save_pretrained(folder / "dense")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
        folder / "dense"
    )
    (folder / "text").write_text(" ".join(random.Random(0).choices(WORDS, k=1024)))
    return [*(str(folder / name) for name in ("dense", "text", "slim")), "--length=16"]


def test_even_widths_go_into_the_config(tmp_path):
    prune_transformers.main(arguments("gpt2", tmp_path))
    slim = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "slim")
    assert [block.mlp.c_fc.nf for block in slim.transformer.h] == [48, 48]


@pytest.mark.slow
def test_even_widths_open_and_generate_without_this_package(tmp_path, capsys):
    generated = []
    for kind in CONFIGS:
        prune_transformers.main(arguments(kind, tmp_path / kind))
        generated.append(capsys.readouterr().out.splitlines()[-1])
    script = (
        "import sys; sys.modules.update(tp_mtlasso=None, torch_pruning=None)\n"
        "from transformers import AutoModelForCausalLM as Model, AutoTokenizer as Tokenizer\n"
        "for folder in sys.argv[1:]:\n"
        "    model, tokenizer = Model.from_pretrained(folder), Tokenizer.from_pretrained(folder)\n"
        "    ids = tokenizer('The history of', return_tensors='pt').input_ids\n"
        "    print(tokenizer.decode(model.generate(ids, max_new_tokens=24)[0]))"
    )
    folders = [tmp_path / kind / "slim" for kind in CONFIGS]
    printed = subprocess.check_output([sys.executable, "-c", script, *folders], text=True)
    assert printed.splitlines() == generated
    gpt2, llama = map(transformers.AutoConfig.from_pretrained, folders)
    assert (gpt2.n_inner, llama.intermediate_size) == (48, 48)


@pytest.mark.parametrize("kind", CONFIGS)
def test_uneven_widths_go_through_save_and_load(kind, tmp_path, capsys):
    options = arguments(kind, tmp_path)
    dense = transformers.AutoModelForCausalLM.from_pretrained(options[0])
    for name, parameter in dense.named_parameters():
        if ".1.mlp." in name:  # an idle block, which a budget takes from first
            parameter.data *= 0.01
    dense.save_pretrained(options[0])
    prune_transformers.main([*options, "--params=0.88", "--round-to=1"])
    printed = capsys.readouterr().out
    slim = mtl.load_pretrained(tmp_path / "slim")
    assert "load_pretrained" in printed and not (tmp_path / "slim" / "model.safetensors").exists()
    assert f"-> {slim.num_parameters():,} (" in printed


@pytest.mark.parametrize(
    "stored", ["\ufeffé one\ntwo", "é one\r\ntwo\r\n", "é one\rtwo", "\n\né one  \n \ntwo\n\n"]
)
def test_text_is_the_same_however_it_was_saved(stored, tmp_path):
    (tmp_path / "text").write_bytes(stored.encode())
    assert prune_transformers.read_text(tmp_path / "text") == "é one\ntwo"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_refused(encoding, tmp_path):
    (tmp_path / "text").write_bytes(("café" if encoding == "cp1252" else "tea").encode(encoding))
    with pytest.raises(SystemExit, match="Save it as UTF-8"):
        prune_transformers.read_text(tmp_path / "text")


def test_too_little_text_and_a_folder_in_use_are_refused(tmp_path, capsys):
    given = arguments("gpt2", tmp_path)
    with pytest.raises(SystemExit, match="only 1024 tokens"):
        prune_transformers.main([*given, "--length=512"])
    with pytest.raises(SystemExit):
        prune_transformers.main([given[0], given[1], given[0]])
    assert "is in use" in capsys.readouterr().err
