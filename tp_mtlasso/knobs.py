import os


def knob(name, default):
    v = os.environ.get("K_" + name)
    return default if v is None else type(default)(v)
