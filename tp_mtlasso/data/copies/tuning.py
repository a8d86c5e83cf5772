"""The tuned constants for finding near-copies."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CopiesTuning:
    """The thresholds and sizes of the search for near-copies.

    Radii are in units of the usual distance between two samples.
    """

    # A group with over this share of all samples is a chain, such as one long recording, and is cut
    # into stretches.
    max_chain_share: float = 0.25
    # This many input values are sketched at once.
    values_per_chunk: int = 1 << 20

    # Each sample is reduced to at most this many numbers.
    sketch_width: int = 64
    # Images are averaged down to this many pixels a side, so that noise and small shifts count for
    # little.
    thumbnail_side: int = 16
    # Distances in a table's raw units count only if this many columns share its variance.
    min_dominant_columns: int = 4
    # Samples need this many nonzero values for two proportional ones to be no coincidence.
    min_pattern_values: int = 8
    # Samples must vary in this many directions for their lengths to be a mere gain.
    min_pattern_dimensions: int = 3
    # In large data, only samples in the same leaf of a random tree are compared. A leaf has at most
    # this many.
    leaf_size: int = 256
    # This many random trees are grown.
    trees: int = 4
    # A sample is linked to at most this many near-copies in each leaf.
    links_per_sample: int = 4

    # This many distances are computed at once.
    distances_per_block: int = 1 << 18
    # The neighbourhoods of at most this many samples are examined.
    queries: int = 256
    # Beyond this radius, closeness alone shows no copy. Two handwritten digits of 8 × 8 pixels come
    # as near as 0.1.
    near_radius: float = 0.08
    # This is the index, among the radii at which neighbours are counted, of the radius 0.17, within
    # which a moving scene is still the same.
    motion_step: int = -5
    # A tight cluster must have a gap of this many radii around it, which is a factor of four.
    wide_gap_steps: int = 8
    # Independent samples are expected to have this many pairs within the chance radius.
    chance_pairs: float = 1e-3
    # Fewer loose clusters than this are taken for classes.
    min_scenes: int = 16
    # A loose cluster that spans fewer dimensions is a category of a table, and not noise.
    noise_dimensions: int = 8
    # It takes this many pairs of neighbours to estimate the dimension from them.
    min_pairs: int = 8

    # MinHash uses this many bands, of two hashes each.
    minhash_bands: int = 24
    # Two texts may differ in this many tokens, since each copy may be two tokens away from their
    # original.
    max_token_edits: int = 4
    # One edit changes at most this many tokens in a row. A longer one is a slot of a template, with
    # new content.
    max_edit_length: int = 2
    # The bigrams that two copies share must carry this many nats beyond what chance gives to the
    # best of all pairs.
    min_surprise: float = 4.0
    # This many pairs of texts are compared at once.
    pairs_per_chunk: int = 4096


TUNING = CopiesTuning()
