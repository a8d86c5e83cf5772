"""Writing, checking and timing ONNX files."""
