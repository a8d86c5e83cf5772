"""Turning a slim model into an int8 ONNX file, with a precision chosen for each layer."""
