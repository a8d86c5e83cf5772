"""This package writes ONNX files, checks them against a model, and times them."""
