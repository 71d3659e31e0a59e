"""Words as rows of character numbers. No ONNX operator takes a string apart, so words come as code points."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cellwright.data.spelling import END, LONGEST_WORD, PADDING, START, Alphabet, Spelled
from cellwright.interface import Input

_WORDS_AT_ONCE = 1 << 13


class Speller(nn.Module):
    numbers: Tensor

    def __init__(self, alphabet: Alphabet) -> None:
        super().__init__()
        self.register_buffer("numbers", torch.from_numpy(alphabet.numbers).int(), persistent=False)
        points = [*map(ord, alphabet.characters), 0, 0, 0x10FFFF]
        self.input = Input(("time", "batch", "positions"), np.array(points, np.int32))

    def forward(self, code_points: Tensor) -> Spelled:
        """Zeros pad each word."""
        steps, batch, positions = code_points.shape
        points = code_points.flatten(0, 1).long()
        sizes = ((points != 0) * torch.arange(1, positions + 1, device=points.device)).amax(1, keepdim=True)
        kept = sizes.clamp(max=LONGEST_WORD)
        places = torch.arange(torch.sym_min(positions, LONGEST_WORD), device=points.device)
        points = points.gather(1, places + (places >= LONGEST_WORD // 2) * (sizes - kept))
        numbers = self.numbers[points.clamp(0, len(self.numbers) - 1)].long() * (places < kept)
        characters = functional.pad(numbers, (0, 1))
        characters = characters + END * (torch.arange(characters.shape[1], device=points.device) == kept)
        rows = torch.arange(steps * batch, device=points.device).view(steps, batch)
        return Spelled(functional.pad(characters, (1, 0), value=START), rows)

    def spell(self, words: Sequence[str]) -> np.ndarray:
        """A row for each word: START, its characters, END, and PADDING."""
        # A huge word would widen every row. What is cut here, `forward` leaves out anyway.
        width, half = min(max(map(len, words), default=0), LONGEST_WORD) or 1, LONGEST_WORD // 2
        table = np.full((len(words), width + 2), PADDING, np.int16)
        for start in range(0, len(words), _WORDS_AT_ONCE):
            rows = slice(start, start + _WORDS_AT_ONCE)
            block = np.array(
                [w if len(w) <= width else w[:half] + w[-half:] for w in words[rows]], f"U{width}"
            )
            points = torch.from_numpy(block.view(np.int32)).view(-1, 1, width)
            table[rows] = self(points.to(self.numbers.device)).characters.cpu().numpy()
        return table
