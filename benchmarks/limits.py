"""Inputs far past the usual size. It needs about 11 GB of memory and 1 GB in $TMPDIR.

python benchmarks/limits.py [calls] [elements] [corpus]
"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import cellwright as cw


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def calls():
    """100,000 calls with changing shapes: training, lengths, inference and a frozen layer."""
    layer, draw = cw.LSTM(4, 8), random.Random(0).randint
    frozen = cw.freeze(layer)
    for call in range(1, 100_001):
        x = torch.zeros(draw(1, 100), draw(1, 40), 4)
        if call % 4 < 2:
            layer(x, lengths=torch.randint(len(x) + 1, x.shape[1:2]) if call % 2 else None)[
                0
            ].sum().backward()
        else:
            with torch.no_grad():
                (frozen if call % 2 else layer)(x)
        if call % 20_000 == 0:
            print(f"{call:8,} calls: {resident_megabytes():.0f} MB")


def elements():
    """An input, an output and saved activations of over 2^31 elements each, against their closed forms."""
    steps, batch, width = 2**11 + 8, 2**14, 64
    small, zeros = torch.rand(batch, 1), torch.zeros(batch, width)
    with torch.no_grad():
        y, _ = cw.scan(lambda x, h: h + x, small.round().expand(steps, -1, -1), zeros)
        torch.testing.assert_close(y[-2], (steps - 1) * small.round().expand(-1, width))
        _, last = cw.scan(lambda x, h: x.mean(-1, keepdim=True) - h, y, zeros[:, :1])
        torch.testing.assert_close(last, steps / 2 * small.round())
    print(f"an output, then an input, of {y.numel():,} elements: right")
    del y
    # The product of two states is differentiated from their saved values. Only the last steps differ from 1.
    x, start = torch.ones(steps, 1, 1), (zeros + 1).requires_grad_()
    x[-3:] = 2
    _, (_, last) = cw.scan(
        lambda x, s: (s[0], (s[1] * x).clamp(max=100)), x.expand(-1, batch, -1), (zeros[:, :1], start)
    )
    torch.testing.assert_close(torch.autograd.grad(last.sum(), start)[0], zeros + 8)
    print("gradients through as many saved activations: right")


def corpus():
    """Peak memory and time of `train lm`, up to its 20th update, on 1 to 100 million words."""
    words = np.array([f"w{number}" for number in range(200_000)])
    million = words[np.random.default_rng(0).zipf(1.2, (50_000, 20)) % len(words)]
    text = "".join(" ".join(line) + "\n" for line in million.tolist())
    for millions in 1, 10, 100:
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "text.txt").open("w") as file:
                file.writelines([text] * millions)
            options = "--out run --no-auto --max-steps 20 --hidden-size 64 --max-vocabulary 10000"
            command = [sys.executable, "-m", "cellwright", "train", "lm", "text.txt", *options.split()]
            started = time.perf_counter()
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
        print(f"{millions:4} million words: {peak:.0f} MB, {time.perf_counter() - started:.0f} s")


for name in sys.argv[1:] or ["calls", "corpus", "elements"]:
    globals()[name]()
