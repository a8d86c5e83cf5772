"""Getting the slim model out: ONNX files and checkpoints."""
