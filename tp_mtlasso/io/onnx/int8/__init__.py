"""Rewriting an ONNX graph so that ONNX Runtime computes its layers with integers.

Only standard operators are written. The runtime fuses them into its own integer kernels.
"""
