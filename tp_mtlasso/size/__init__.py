"""How much a model holds and computes, at any widths."""
