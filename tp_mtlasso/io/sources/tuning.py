"""The tuned constants that decide how much data the command reads, and how it is batched."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceTuning:
    """The sample counts and batch sizes of the command's inputs."""

    # How many samples of each kind are drawn unless the user passes --samples.
    default_images: int = 512
    default_array_rows: int = 512
    default_table_rows: int = 4096
    default_texts: int = 2048
    default_windows: int = 64
    # The command refuses data that gives fewer samples than this.
    min_samples: int = 8
    # The share of the samples that is held out from fitting, to judge the slim model on.
    held_out_share: float = 1 / 8
    # How many texts are read to fill one window of a language model. This is enough even if the
    # lines are short.
    texts_per_window: int = 32
    # How many texts are padded into one batch.
    text_batch_size: int = 32
    # The sizes of the batches of texts that are added to check an ONNX file.
    varied_batch_sizes: tuple[int, ...] = (5, 1, 2)


TUNING = SourceTuning()
