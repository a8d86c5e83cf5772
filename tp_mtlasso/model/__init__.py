"""Any model as a whole: how to call it, compare its outputs, count its cost and put it back."""
