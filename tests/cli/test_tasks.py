"""Each task runs end to end, and its reported score is the one that the shipped file gets.

The labels are the dense model's own answers with some changed. The expected scores are computed
here, from the dense model in torch and from `model.onnx` in ONNX Runtime.
"""

import csv
import json
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_model
from sklearn import metrics
from torch import nn

import tp_mtlasso as mtl
from tests.networks import digits, trained_mlp
from tp_mtlasso.api.delivery import Delivery

WORDS = [a + b + c for a in "bdfghk" for b in "aeiou" for c in "lmnp"]
VOCABULARY = {w: i for i, w in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
TOKENIZER = hf.BertTokenizer(vocab=VOCABULARY, model_max_length=48)
SIZES = {"vocab_size": len(VOCABULARY), "hidden_size": 16, "intermediate_size": 32}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
SEQ2SEQ = {"vocab_size": len(VOCABULARY), "d_model": 16, "init_std": 0.5, "pad_token_id": 0}
SEQ2SEQ |= {"bos_token_id": 2, "decoder_start_token_id": 2, "eos_token_id": 3}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
QUICK = "--no-recover", "--fail-on", "never"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random.seed(0)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def prune(command, monkeypatch):
    """Run the command, and return its report. A row's further runs skip the slow export."""

    def run(*arguments, target=("--ratio", 0.6), export=True):
        with monkeypatch.context() as patch, torch.enable_grad():
            if not export:
                patch.setattr(Delivery, "_run_later_stages", lambda *_: None)
            output = command("prune", *arguments, *target, *QUICK, "-o", "slim", "--force")
        report = json.loads(Path("slim/report.json").read_text())
        assert report["onnx"]["passed"] == export
        return report | {"output": output}

    return run


def text(length=8):
    return " ".join(random.sample(WORDS, length))


def save(model, *preprocessors):
    for part in (model, *(preprocessors or [TOKENIZER])):
        part.save_pretrained("dense")
    return model.eval()


def write_table(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_lines(name, items):
    Path(name).write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in items))


def encode(*columns):
    return dict(TOKENIZER(*map(list, columns), return_tensors="pt"))


def shipped(**inputs):
    session = onnxruntime.InferenceSession("slim/model.onnx")
    return [torch.tensor(x) for x in session.run(None, {k: v.numpy() for k, v in inputs.items()})]


def measures(report):
    return {measure["name"]: measure["value"] for measure in report["verdict"]["measures"]}


def assert_scores(report, metric, samples, before, after):
    score = report["score"]
    assert (score["metric"], score["samples"]) == (metric, samples)
    assert (score["before"], score["after"]) == pytest.approx((before, after), abs=1e-3)
    assert before != after and score["low"] < after - before < score["high"]
    assert f"{metric} went from {str(float(before))[:2]}" in report["output"]


def assert_has_the_same_verdict_without_labels(labelled, unlabelled):
    assert unlabelled["score"] is None and "labelled samples" not in unlabelled["output"]
    assert unlabelled["verdict"]["task"] == labelled["verdict"]["task"]
    assert measures(unlabelled) == pytest.approx(measures(labelled))


@pytest.mark.slow
def test_a_classifier_of_pairs_gets_its_accuracy_without_the_pruned_rows(prune):
    names = ["Same", "Other", "Unsure"]
    config = hf.BertConfig(**SIZES, id2label=dict(enumerate(names)))
    dense = save(hf.BertForSequenceClassification(config))
    pairs = [(text(), text()) for _ in range(240)]
    inputs = encode(*zip(*pairs, strict=True))
    answers = dense(**inputs).logits.argmax(1)
    labels = torch.where(torch.arange(240) % 10 == 0, (answers + 1) % 3, answers)
    rows = [(*pair, names[label].lower()) for pair, label in zip(pairs, labels, strict=True)]
    write_table("train.csv", "ab", pairs[:120])
    write_table("test.csv", ["a", "b", "gold"], rows[100:])
    data = "dense", "--data", "train.csv", "--column", "a", "--column", "b"
    report = prune(*data, "--eval", "test.csv", "--label-column", "gold")
    after = metrics.accuracy_score(labels[120:], shipped(**inputs)[0].argmax(1)[120:])
    assert_scores(report, "accuracy", 120, 90, 100 * after)
    assert "20 labelled samples are not scored" in report["output"]
    assert_has_the_same_verdict_without_labels(report, prune(*data, export=False))


@pytest.mark.slow
def test_a_fine_tuned_timm_model_gets_its_accuracy_on_class_folders(prune):
    dense = timm.create_model("test_resnet", num_classes=3).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(dense))
    images = [Image.fromarray(x.numpy()) for x in torch.randint(256, (72, 2, 2, 3)).byte()]
    pixels = torch.stack(list(map(prepare, images)))
    dense.fc.bias -= dense(pixels).mean(0)
    save_model(dense, "net.safetensors")
    labels = dense(pixels).argmax(1)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        folder = Path("photos" if number < 24 else f"test/{['daisy', 'rose', 'tulip'][label]}")
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}.png")
    data = "timm:test_resnet", "--weights", "net.safetensors", "--data", "photos"
    report = prune(*data, "--eval", "test", target=("--ratio", 0.8))
    after = metrics.accuracy_score(labels[24:], shipped(x=pixels[24:])[0].argmax(1))
    assert_scores(report, "accuracy", 48, 100, 100 * after)
    assert "sorted order: 'daisy', 'rose', 'tulip'" in " ".join(report["warnings"])


@pytest.mark.slow
def test_a_cross_encoder_gets_its_mrr_or_its_rank_correlation(prune):
    dense = save(hf.BertForSequenceClassification(hf.BertConfig(**SIZES, num_labels=1)))
    pairs = [(query, text()) for query in [text(4) for _ in range(70)] for _ in range(4)]
    inputs = encode(*zip(*pairs[160:], strict=True))
    scores = dense(**inputs).logits.view(30, 4)
    relevant = scores == scores.amax(1, keepdim=True)
    grades = scores.flatten() + torch.randn(120) / 4
    columns = zip(pairs[160:], relevant.flatten().int().tolist(), grades.tolist(), strict=True)
    write_table("train.csv", "qp", pairs[:160])
    write_table("test.csv", ["q", "p", "hit", "grade"], [(*pair, *x) for pair, *x in columns])
    data = "dense", "--data", "train.csv", "--column", "q", "--column", "p"
    report = prune(*data, "--eval", "test.csv", "--label-column", "hit")
    slim = shipped(**inputs)[0].view(30, 4)
    after = metrics.label_ranking_average_precision_score(relevant, slim)  # MRR, with one hit each
    assert_scores(report, "MRR", 120, 100, 100 * after)
    assert report["verdict"]["task"] == "ranking"
    assert_has_the_same_verdict_without_labels(report, prune(*data, export=False))

    report = prune(*data, "--eval", "test.csv", "--label-column", "grade", export=False)
    ranks = np.corrcoef([x.flatten().argsort().argsort() for x in (grades, scores, slim)])
    assert_scores(report, "Spearman's correlation", 120, *ranks[0, 1:])


def test_a_tagger_gets_its_entity_f1(prune):
    def entities(classes):
        lines = ("".join("OBI"[tag] for tag in row) for row in classes.tolist())
        return {(i, m.span()) for i, x in enumerate(lines) for m in re.finditer("[BI]I*", x)}

    def f1(classes):
        found, right = entities(classes), entities(tags)
        return 200 * len(found & right) / (len(found) + len(right))

    names = ["O", "B-PER", "I-PER"]
    config = hf.BertConfig(**SIZES, id2label=dict(enumerate(names)))
    dense = save(hf.BertForTokenClassification(config))
    inputs = encode(sentences := [text() for _ in range(60)])
    answers = dense(**inputs).logits[:, 1:-1].argmax(2)
    tags = answers.where(torch.rand(60, 8) > 0.1, 0)
    write_lines("train.txt", (text() for _ in range(120)))
    rows = zip(sentences, tags.tolist(), strict=True)
    write_lines("test.jsonl", ({"tokens": x.split(), "ner_tags": row} for x, row in rows))
    report = prune("dense", "--data", "train.txt", "--eval", "test.jsonl")
    after = f1(shipped(**inputs)[0][:, 1:-1].argmax(2))
    assert_scores(report, "entity F1", 60, f1(answers), after)
    assert "entities" in measures(report)
    unlabelled = prune("dense", "--data", "train.txt", export=False)
    assert_has_the_same_verdict_without_labels(report, unlabelled)


@pytest.mark.slow
def test_a_model_that_answers_questions_gets_its_f1_on_squads_json(prune):
    def answer(starts, ends):
        spans = [(i, j) for i in range(10) for j in range(i, 10)]
        for context, start, end in zip(contexts, starts[:, 6:], ends[:, 6:], strict=True):
            i, j = max(spans, key=lambda span: start[span[0]] + end[span[1]])
            yield context.split()[i : j + 1]

    def f1(found):
        pairs = list(zip(found, labels, strict=True))
        shared = [(Counter(x) & Counter(y)).total() / (len(x) + len(y)) for x, y in pairs]
        return 200 * np.mean(shared)

    def paragraph(question, context, words):
        answers = [{"text": " ".join(words), "answer_start": context.index(words[0])}]
        return {"context": context, "qas": [{"id": "", "question": question, "answers": answers}]}

    dense = save(hf.BertForQuestionAnswering(hf.BertConfig(**SIZES)))
    questions, contexts = [text(4) for _ in range(40)], [text(10) for _ in range(40)]
    inputs = encode(questions, contexts)
    answers = list(answer(*dense(**inputs).values()))
    labels = [words[:3] for words in answers]
    squad = {"data": [{"paragraphs": list(map(paragraph, questions, contexts, labels))}]}
    Path("dev.json").write_text(json.dumps(squad))
    write_table("train.csv", ["question", "context"], [(text(4), text(10)) for _ in range(120)])
    report = prune("dense", "--data", "train.csv", "--eval", "dev.json")
    assert_scores(report, "F1", 40, f1(answers), f1(answer(*shipped(**inputs))))
    assert report["verdict"]["task"] == "answers"
    unlabelled = prune("dense", "--data", "train.csv", export=False)
    assert_has_the_same_verdict_without_labels(report, unlabelled)


@pytest.mark.slow
def test_an_embedder_is_judged_by_its_neighbours_and_takes_no_labels(prune, command, files):
    data = files / "sentences", "--data", files / "text.txt"
    assert "neighbours" in measures(prune(*data))
    assert ": passed" in command("verify", "slim", *data[1:], "--samples", 16)
    assert "Leave out" in command("prune", *data, "--max-drop", 1, "-o", "other", code=2)


@pytest.mark.slow
def test_a_language_model_is_judged_by_kl_and_perplexity_on_chats_and_on_prose(prune):
    template = "{% for m in messages %}[CLS] {{ m.content }} [SEP] {% endfor %}"
    tokenizer = hf.BertTokenizer(vocab=VOCABULARY, chat_template=template)
    save(hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, pad_token_id=0)), tokenizer)
    chats = ([{"role": x, "content": text()} for x in ("user", "assistant")] for _ in range(64))
    write_lines("chats.jsonl", ({"id": i, "messages": chat} for i, chat in enumerate(chats)))
    write_lines("prose.txt", (text() for _ in range(120)))
    for name in ("chats.jsonl", "prose.txt"):
        report = prune("dense", "--data", name, "--length", 24, export=name == "chats.jsonl")
        assert measures(report)["kl"] > 0 and "perplexity" in report["output"]


@pytest.mark.slow
def test_a_translator_is_judged_by_its_texts_with_or_without_targets(prune):
    model = hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ, forced_eos_token_id=None))
    model.generation_config.max_length = 8
    save(model)
    write_table("pairs.csv", ["en", "de"], [(text(), text(6)) for _ in range(40)])
    data = "dense", "--data", "pairs.csv", "--column", "en"
    assert "texts" in measures(prune(*data, "--column", "de"))
    assert "texts" in measures(prune(*data, export=False))


@pytest.mark.slow
def test_speech_models_are_judged_by_their_transcripts(prune):
    Path("clips").mkdir()
    for number in range(24):
        soundfile.write(f"clips/{number}.wav", torch.randn(4000 + 80 * number) / 8, 8000)
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"abcdefg"]
    Path("vocab.json").write_text(json.dumps({x: i for i, x in enumerate(letters)}))
    convolutions = {"conv_dim": (8, 8), "conv_stride": (20, 20), "conv_kernel": (20, 20)}
    convolutions |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(**SIZES | {"vocab_size": 12}, **convolutions)
    preprocessors = hf.Wav2Vec2FeatureExtractor(), hf.Wav2Vec2CTCTokenizer("vocab.json")
    save(hf.Wav2Vec2ForCTC(config), *preprocessors)
    assert prune("dense", "--data", "clips")["verdict"]["task"] == "transcripts"

    Path("dense").rename("wav2vec2")
    sizes = {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 12}
    config = hf.WhisperConfig(**SEQ2SEQ, **sizes, begin_suppress_tokens=None)
    extractor = hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    save(hf.WhisperForConditionalGeneration(config), extractor, TOKENIZER)
    report = prune("dense", "--data", "clips", export=False)
    assert report["verdict"]["task"] == "transcripts"


@pytest.mark.slow
def test_a_table_is_pruned_to_a_drop_in_accuracy_on_rows_that_chose_nothing(
    prune, files, monkeypatch
):
    def accuracy(logits):
        return 100 * metrics.accuracy_score(labels[scored], logits.argmax(1))

    rows = digits()[0][:900]
    labels = trained_mlp()(rows).argmax(1).where(torch.arange(900) % 20 > 0, 0)
    table = [(i, *rows[i].tolist(), int(labels[i])) for i in range(900)]
    write_table("digits.csv", ["id", *(f"x{i}" for i in range(64)), "digit"], table)

    seen, step = set(), mtl.MultiTaskLassoPruner.step

    def watch(module, inputs):
        if isinstance(module, nn.Linear) and inputs[0].shape[1:] == (64,):
            seen.update(row.detach().float().numpy().tobytes() for row in inputs[0])

    def watched_step(pruner):
        with nn.modules.module.register_module_forward_pre_hook(watch):
            return step(pruner)

    monkeypatch.setattr(mtl.MultiTaskLassoPruner, "step", watched_step)
    model = "tests.networks:untrained_digit_mlp", "--weights", files / "mlp.safetensors"
    data = "--data", "digits.csv", "--label-column", "digit", "--samples", 300
    report = prune(*model, *data, target=("--max-drop", 4))
    scored = torch.tensor([row.numpy().tobytes() not in seen for row in rows])
    before, after = accuracy(trained_mlp()(rows[scored])), accuracy(shipped(input=rows[scored])[0])
    assert report["score"]["samples"] == pytest.approx(int(scored.sum()), abs=5)
    assert report["score"]["before"] == pytest.approx(before, abs=0.5)
    assert report["score"]["after"] == pytest.approx(after, abs=0.5)
    assert report["score"]["meets_max_drop"] == (round(before - after, 6) <= 4)
    assert "a drop of at most 4 points" in report["output"] and "Score:" not in report["output"]
    assert report["macs_after"] < report["macs_before"] / 3


def test_a_table_with_a_numeric_target_gets_its_r2(prune, monkeypatch):
    code = "from torch.nn import *\n"
    code += "build = lambda: Sequential(Linear(12, 32), ReLU(), Linear(32, 1))"
    Path("regressor.py").write_text(code)
    monkeypatch.syspath_prepend(Path.cwd())
    dense, rows = __import__("regressor").build(), torch.randn(300, 12)
    save_model(dense, "net.safetensors")
    prices = dense(rows) + torch.randn(300, 1) / 20
    header = [*(f"x{i}" for i in range(12)), "price"]
    write_table("train.csv", header, torch.cat([rows, prices], 1)[:200].tolist())
    write_table("test.csv", header, torch.cat([rows, prices], 1)[200:].tolist())
    data = "--data", "train.csv", "--eval", "test.csv", "--label-column", "price"
    report = prune("regressor:build", "--weights", "net.safetensors", *data, export=False)
    slim = mtl.load_pretrained("slim", trust_remote_code=True)
    scores = (metrics.r2_score(prices[200:], model(rows[200:])) for model in (dense, slim))
    assert_scores(report, "R²", 100, *scores)
