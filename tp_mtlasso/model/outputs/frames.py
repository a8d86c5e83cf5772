"""The frames of a speech model that is trained by connectionist temporal classification (CTC)."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class FrameFormat:
    """How to read an output that scores the characters, and a blank, in each frame.

    Attributes:
        blank: The class that stands for no character.
        time_first: Whether the frames come before the samples, as `nn.CTCLoss` takes them.
        convolutions: The kernel size and stride of each convolution that turns the input into
            frames, if the model's configuration lists them.
    """

    blank: int
    time_first: bool = False
    convolutions: tuple[tuple[int, int], ...] = ()

    def find_real_frames(self, real_inputs: Tensor, frames: int) -> Tensor:
        """Return a mask of samples × `frames` that is false at padding, given the input's mask."""
        lengths, longest = real_inputs.sum(1), real_inputs.shape[1]
        for kernel, stride in self.convolutions:
            lengths, longest = (lengths - kernel) // stride + 1, (longest - kernel) // stride + 1
        # Whatever else shortens the sequence is taken to do so evenly.
        steps = torch.arange(frames, device=lengths.device)
        return steps * longest < lengths[:, None] * frames

    def decode(self, classes: Tensor) -> list[int]:
        """Return the characters that one sample's top classes spell, without repeats and blanks."""
        collapsed = classes.unique_consecutive()
        characters: list[int] = collapsed[collapsed != self.blank].tolist()
        return characters
