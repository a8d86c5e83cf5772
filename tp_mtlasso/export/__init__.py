"""This package writes slim models out, as ONNX files, checkpoints or transformers models."""
