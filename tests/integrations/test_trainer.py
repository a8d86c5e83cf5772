import re

import pytest
import transformers as hf

import tp_mtlasso as mtl
from integrations import trainer
from tests.networks import parameters

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *"abcdefgh"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
def test_a_slim_classifier_learns_in_the_trainer_and_opens_afterwards(tmp_path, capsys):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=len(WORDS), intermediate_size=64, **sizes)
    (dense := hf.BertForSequenceClassification(config)).save_pretrained(folder := tmp_path / "m")
    tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    tokenizer.save_pretrained(folder)
    rows = [f"{a} {b} {WORDS[5 + n]},{n}" for a in WORDS[7:] for b in WORDS[7:] for n in (0, 1)]
    (table := tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
    options = f"-o={tmp_path / 'slim'}", "--macs=0.7", "--rate=0.01", "--epochs=8"
    trainer.main([str(folder), str(table), *options])
    scores = dict(re.findall(r"^([\w-]+): ([\d.]+)% right", capsys.readouterr().out, re.M))
    assert float(scores["pruned"]) < float(scores["fine-tuned"]) == 100
    before, batch = parameters(dense), dict(tokenizer("a b bad", return_tensors="pt"))
    slim = mtl.load(dense.eval(), tmp_path / "slim/slim.safetensors", batch)
    assert parameters(slim) < before and slim(**batch).logits.argmax() == 1
