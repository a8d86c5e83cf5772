"""The maths of int8: rounding weights, equalising ranges, and trading error against time."""
