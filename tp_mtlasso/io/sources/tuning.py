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
    # A model that gives answers is judged on up to this many more samples for each default one.
    judged_per_usual_sample: int = 2
    # Recovery reads up to this many more samples for each default one, and in proportion more with
    # a time limit beyond these minutes. It could not train on others in its time.
    trained_per_usual_sample: int = 16
    usual_recovery_minutes: float = 10.0
    # An array is a table if its samples are flat and at most this wide. Wider ones are signals,
    # such as recordings, of which thousands would take too much memory.
    max_table_columns: int = 4096
    # How many examples are looked at to see what the labels are, or whether chats fit --length.
    inspected_examples: int = 128
    # How many samples an encoder-decoder generates for at a time, which bounds the read-ahead.
    generation_chunk: int = 64
    # Generating a decoder's input takes about this many times as long as training on it.
    generation_cost: int = 8
    # The overlap of a long context's windows, with which BERT was trained and scored on SQuAD.
    context_overlap: int = 128
    # The fitted samples that nearly copy held-out ones are left out, unless they are more than this
    # share. The pruner then leaves out the held-out ones instead.
    max_dropped_share: float = 1 / 2
    # How many texts are padded into one batch.
    text_batch_size: int = 32
    # The sizes of the batches of texts that are added to check an ONNX file.
    varied_batch_sizes: tuple[int, ...] = (5, 1, 2)


TUNING = SourceTuning()
