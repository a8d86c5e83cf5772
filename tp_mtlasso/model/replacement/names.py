"""Mapping the names in replacement modules back to the names in the dense model."""

import re

from tp_mtlasso.model.replacement.factors import FACTORS

# Each pattern matches a name inside a replacement module, and maps to the original name.
_DENSE_NAMES = {
    rf"\.({'|'.join(FACTORS)})\b": "",
    r"\bin_proj_[qkv]\.(weight|bias)$": r"in_proj_\1",
    r"\bpacked\.out_proj": "out_proj",
    r"\bcells\.(l\d+\w*)\.(ih|hh)\.(weight|bias)$": r"\3_\2_\1",
    r"\bseparate\.\d+\.(gate|up)\.weight$": "gate_up_proj",
    r"\bseparate\.\d+\.down\.weight$": "down_proj",
}


def dense_name(name: str) -> str:
    """Return the name that a tensor or layer had before its module was factorised or unpacked.

    For example, "fc.first_factor.weight" gives "fc.weight", and "attn.in_proj_q.bias" gives
    "attn.in_proj_bias". Any other name is returned unchanged.
    """
    for pattern, original in _DENSE_NAMES.items():
        name = re.sub(pattern, original, name)
    return name
