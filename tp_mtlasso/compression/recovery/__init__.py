"""A short distillation from the dense model, on the calibration data alone."""
