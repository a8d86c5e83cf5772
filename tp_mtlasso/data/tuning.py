"""The tuned constants for reading, splitting and batching the data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataTuning:
    """The numbers that trade the quality of the data handling against time and memory."""

    # A batch's largest activation has about this many values, which is what a CPU's cache holds.
    activation_values: int = 1 << 21
    # Batches are this many times larger on an accelerator.
    accelerator_batch_factor: int = 16
    # A backward pass must keep all of a batch's activations, so together they may be at most this
    # many times `activation_values`.
    activations_per_batch: int = 64
    # The probe is run some twenty times, so it is this many times smaller than a batch.
    probes_per_batch: int = 8
    # The probe has at most this many samples.
    max_probe_samples: int = 8
    # Long sequences are cut to this length for the trials. A few dozen tokens show a fault as well
    # as thousands do.
    probe_tokens: int = 48

    # A group of near-copies with over this share of the distinct samples may be a whole class, so
    # it is never withheld from the fit.
    large_group_share: float = 1 / 16
    # A large group must also have more samples than this, however small the data is.
    large_group_size: int = 8
    # This many independent held-out samples are enough for a verdict.
    enough_held_out: int = 30
    # Held-out samples are divided into those that guide the search and those that judge its result.
    # The former are this many for each fitted one and at least enough, and so must the latter be.
    choosing_per_fitted: float = 1 / 7
    enough_choosing_samples: int = 128
    # A search by the verdict holds out this share by default, and divides it evenly, within bounds.
    verdict_search_share: float = 1 / 2
    min_part_samples: int = 8
    min_topics: int = 20  # With fewer queries or contexts, both parts need some of each.
    max_choosing_samples: int = 800
    max_judging_samples: int = 1200
    # Under that search or with recovery, the refit uses no more than this. Recovery gets the rest.
    enough_fitted_images: int = 512
    # Small images give each layer few rows and cost little, so as many are taken as have this many
    # values together. That is 512 colour images of 100 × 100 pixels.
    enough_fitted_values: int = 15_360_000
    max_fitted_images: int = 4096
    enough_fitted_tokens: int = 16_000
    fitted_tokens_per_feature: int = 8  # A model with wide layers needs this many, if that is more.
    min_fitted_samples: int = 32
    # A table's column is rare if its variance comes from fewer effective samples than this.
    rare_column_samples: int = 4
    # A column that has its usual value in all but this share of the rows is combined with others.
    sparse_column_share: float = 0.05
    # If this many fitted rows use two such columns, the held-out rows have enough of them too.
    ample_combined_rows: int = 100
    # By the rule of three, what n rows do not show makes up at most 3/n of the inputs.
    max_unseen_rows: int = 3

    # With recovery, at most this much of the data is held in memory, and the rest waits on disk.
    resident_samples: int = 4096
    resident_rows: int = 32_768  # of a table
    resident_bytes: int = 1 << 30
    buffer_load: float = 0.5  # The rest is read back in parts of this share of that.
    spool_disk_share: float = 0.5  # It may take this share of the temporary folder's free space.

    # This much data is read whatever the memory limit is. A lower limit is refused later, by all
    # ranks together.
    always_read_bytes: int = 1 << 26
    # An iterable with more items than this is taken to be endless.
    max_items: int = 1_000_000
    # This many one-sample batches are stored as one, since so many tensors would take too much
    # memory.
    stack_size: int = 1024
    # A dataset's total size is extrapolated once this many of its items have been read.
    items_before_forecast: int = 32


TUNING = DataTuning()
