"""`Alphabet.spell` with tensors. No ONNX operator takes a string apart, so words come as code points."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.data.spelling import END, LONGEST_WORD, START, Alphabet, Spelled
from cellwright.interface import Input


class Speller(nn.Module):
    numbers: Tensor

    def __init__(self, alphabet: Alphabet) -> None:
        super().__init__()
        self.register_buffer("numbers", torch.from_numpy(alphabet.numbers).int())
        points = [*map(ord, alphabet.characters), 0, 0, 0x10FFFF]
        self.input = Input(("time", "batch", "positions"), np.array(points, np.int32))

    def forward(self, code_points: Tensor) -> Spelled:
        """Zeros pad each word."""
        steps, batch, positions = code_points.shape
        points = code_points.flatten(0, 1).long()
        sizes = ((points != 0) * torch.arange(1, positions + 1)).amax(1, keepdim=True)
        kept, places = sizes.clamp(max=LONGEST_WORD), torch.arange(torch.sym_min(positions, LONGEST_WORD))
        points = points.gather(1, places + (places >= LONGEST_WORD // 2) * (sizes - kept))
        numbers = self.numbers[points.clamp(0, len(self.numbers) - 1)].long() * (places < kept)
        characters = functional.pad(numbers, (0, 1))
        characters = characters + END * (torch.arange(characters.shape[1]) == kept)
        rows = torch.arange(steps * batch).view(steps, batch)
        return Spelled(functional.pad(characters, (1, 0), value=START), rows)
