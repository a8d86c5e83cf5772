"""Dispatch modes, which intercept torch's operators before their kernels run."""
