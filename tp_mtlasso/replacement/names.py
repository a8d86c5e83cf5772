"""The names that tensors had before their modules were replaced."""

import re

from tp_mtlasso.replacement.factors import FACTORS

_FORMERLY = {
    rf"\.({'|'.join(FACTORS)})\b": "",
    r"\bin_proj_[qkv]\.(weight|bias)$": r"in_proj_\1",
    r"\bpacked\.out_proj": "out_proj",
    r"\bcells\.(l\d+\w*)\.(ih|hh)\.(weight|bias)$": r"\3_\2_\1",
    r"\bseparate\.\d+\.(gate|up)\.weight$": "gate_up_proj",
    r"\bseparate\.\d+\.down\.weight$": "down_proj",
}


def dense_name(name: str) -> str:
    for pattern, former in _FORMERLY.items():
        name = re.sub(pattern, former, name)
    return name
