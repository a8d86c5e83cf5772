"""Prune a text classifier, and then fine-tune the slim model with the transformers `Trainer`.

It needs `pip install accelerate pandas`. The table has the columns `text` and `label`, where a
label is the index of a class. Run it from the repository's root:

    python -m integrations.trainer my-classifier/ reviews.csv -o slim/
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import transformers as hf

import tp_mtlasso as mtl

CALIBRATION_TEXTS = 512


def measure_accuracy(prediction: hf.EvalPrediction) -> dict[str, float]:
    """Return the per cent of the labels that the logits get right."""
    return {"accuracy": 100 * (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


def make_trainer(model: Any, tokenizer: Any, rows: list[Any], args: Any) -> hf.Trainer:
    """Return a trainer that learns from nine tenths of `rows`, and is scored on the first tenth."""
    # A checkpoint of the Trainer's would have the dense model's config, and could not be opened.
    settings = hf.TrainingArguments(
        args.output, num_train_epochs=args.epochs, learning_rate=args.rate, save_strategy="no"
    )
    test, train = rows[: len(rows) // 10], rows[len(rows) // 10 :]
    data = {"train_dataset": train, "eval_dataset": test, "processing_class": tokenizer}
    return hf.Trainer(model, settings, compute_metrics=measure_accuracy, **data)


def main(argv: Sequence[str] | None = None) -> None:
    """Write the fine-tuned slim model, and print the accuracy after each stage."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="the name or the folder of a trained text classifier")
    parser.add_argument("table", type=Path, help="a CSV file of texts and labels")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--macs", type=float, default=0.3, help="the share of the MACs to keep")
    parser.add_argument("--epochs", type=float, default=1, help="epochs of fine-tuning")
    parser.add_argument("--rate", type=float, default=2e-5, help="the learning rate")
    args = parser.parse_args(argv)
    if args.output.exists() and any(args.output.iterdir()):
        parser.error(f"{args.output} is not empty. Choose a new folder.")

    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    model = hf.AutoModelForSequenceClassification.from_pretrained(args.model)
    table = pd.read_csv(args.table).sample(frac=1, random_state=0)
    if not table.label.isin(classes := range(model.config.num_labels)).all():
        parser.error(f"Every label must be the index of a class, from 0 to {classes[-1]}.")
    rows = [{**tokenizer(r.text, truncation=True), "label": r.label} for r in table.itertuples()]
    texts = list(table.text[len(table) // 10 :][:CALIBRATION_TEXTS])
    batches = [
        dict(tokenizer(texts[i : i + 16], padding=True, truncation=True, return_tensors="pt"))
        for i in range(0, len(texts), 16)
    ]
    scores = {"dense": make_trainer(model, tokenizer, rows, args).evaluate()}

    cuts = {"target_macs": args.macs, "prune_num_heads": True, "prune_blocks": True}
    pruner = mtl.MultiTaskLassoPruner(model, batches[0], calibration=batches, **cuts)
    print(pruner.step())
    # The cut replaces the parameters, so the trainer and its optimizer are made after it.
    trainer = make_trainer(model, tokenizer, rows, args)
    scores["pruned"] = trainer.evaluate()
    trainer.train()
    scores["fine-tuned"] = trainer.evaluate()

    # `mtl.load` opens this, given the dense model and a batch.
    mtl.save(pruner, args.output / "slim.safetensors")
    pruner.export_onnx(args.output / "model.onnx")
    for stage, score in scores.items():
        print(f"{stage}: {score['eval_accuracy']:.1f}% right")


if __name__ == "__main__":
    main()
