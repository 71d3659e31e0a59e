"""Every reader, given spoiled files, either reads them or raises InputError.

python tests/data/test_fuzzed_files.py START STOP    tries a range of seeds
"""

import gzip
import io
import json
import random
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import pytest
from stored_runs import FOLDER, KINDS

import cellwright as cw
from cellwright.data.chorales import read_chorales
from cellwright.data.idx import read_images
from cellwright.data.vectors import read_vectors
from cellwright.errors import InputError
from cellwright.tasks.model import Files

ODD = [
    *b'\n \r \t , ; : " # - . = | \0 \xff'.split(b" "),
    *b"nan inf 1e999 -1e308 99999999999999999999 0001-01-01 9999-12-31 @data B- I-X [ { null".split(),
    *map(str.encode, ["", " ", "\n\n", "\u00b2", "\u0663", "\u2028", "\U0001f600", "__label__"]),
]


def spoiled(content, draw):
    for _ in range(draw.choice([1, 1, 2, 5])):
        lines = content.split(b"\n")
        line, start = draw.randrange(min(len(lines), draw.choice([3, 1000]))), draw.randint(0, len(content))
        odd, byte = draw.choice(ODD), content[start : start + 1]
        start = draw.choice([start, start % 80])
        content = draw.choice(
            [
                content[:start] + odd + content[start + draw.choice([0, 1, 4, 12]) :],
                content[:start],
                content.replace(byte or b"x", odd),
                b"\n".join([*lines[:line], odd, *lines[line + 1 :]]),
                b"\n".join([*lines[:line], *lines[line : line + 1] * 2, *lines[line + 1 :]]),
                b"\n".join(lines[line:]),
            ]
        )
    return content


def formats():
    """The kind of run, the file's name, and its content."""
    texts = [line.split(",", 1) for line in KINDS["texts"][1].read_text().splitlines()[1:]]
    tagged = [line.split("\t") for line in KINDS["tag"][1].read_text().splitlines()]
    archive = io.BytesIO()
    np.savez(archive, x=np.arange(96.0).reshape(8, 6, 2), y=np.arange(8) % 2)
    yield from ((kind, file.name, file.read_bytes()) for kind, (_, file, _) in KINDS.items())
    yield "texts", "a.jsonl", "".join(json.dumps({"label": a, "text": b}) + "\n" for a, b in texts).encode()
    yield "texts", "a.txt", "".join(f"{a} {b}\n" for a, b in texts).encode()
    yield "sequences", "a.tsv", "".join(f"{i % 2}\t{i}.5\t2\t-3\t4\n" for i in range(12)).encode()
    yield "sequences", "a.npz", archive.getvalue()
    rows = (f"1\t{row[0]}\t_\t{row[1]}" + "\t_" * 6 if row[0] else "\n# text = x" for row in tagged)
    yield "tag", "a.conllu", "\n".join(rows).encode()
    sentences = [block.split() for block in KINDS["tag"][1].read_text().strip().split("\n\n")[:12]]
    yield (
        "tag",
        "a.jsonl",
        "\n".join(json.dumps({"tokens": s[::2], "tags": s[1::2]}) for s in sentences).encode(),
    )
    yield (
        "tag",
        "a.csv",
        "\n".join(["text,tags", *(f'{" ".join(s[::2])},"{s[1::2]}"' for s in sentences)]).encode(),
    )
    rows = (f"{n},{s[i]},{s[i + 1]}" for n, s in enumerate(sentences) for i in range(0, len(s), 2))
    yield "tag", "b.csv", "\n".join(["sentence,word,tag", *rows]).encode()
    rows = (" ".join(f"{s[i]}/{s[i + 1]}" for i in range(0, len(s), 2)) for s in sentences)
    yield "tag", "a.txt", "\n".join(rows).encode()
    sales = KINDS["forecast"][1].read_bytes()
    yield "forecast", "a.csv", sales.replace(b",", b";").replace(b".", b",").replace(b"2024-", b"24/")


def read_spoiled_files(seed, folder, models):
    """Returns the share of readings that were refused."""
    draw, readings = random.Random(seed), []

    def write(name, content):
        (folder / name).write_bytes(content)
        return folder / name

    for kind, name, content in formats():
        model, file = models[kind], write(f"{kind}-{name}", spoiled(content, draw))
        settings = model.settings_type.choose(None, KINDS[kind][2])
        readings += [
            lambda m=model, f=file, s=settings: m.prepare(Files(f, None, "utf-8"), s, set()),
            lambda m=model, f=file: json.dumps(m.evaluate(f), allow_nan=False),
            lambda m=model, f=file: list(m.predict_file(f)),
        ]
    chorales = json.dumps(
        dict.fromkeys(["train", "valid", "test"], [[[60, 64], [], [62]]] * 3), indent=1
    ).encode()
    write("t10k-labels-idx1-ubyte.gz", gzip.compress(bytes([0, 0, 8, 1, 0, 0, 0, 2, 1, 0])))
    write("t10k-images-idx3-ubyte", spoiled(bytes([0, 0, 8, 3, *[0, 0, 0, 2] * 3, *range(8)]), draw))
    readings += [
        lambda: read_images(folder, "t10k"),
        lambda: read_chorales(write("chorales.json", spoiled(chorales, draw))),
        lambda: read_vectors(
            write("vectors.txt", spoiled(b"3 2\na 1 2\nb .5 -1\nc 0 1e-3\n", draw)), ["a"], 5
        ),
    ]
    refused = 0
    for reading in readings:
        try:
            reading()
        except InputError:
            refused += 1
    return refused / len(readings)


@pytest.fixture(scope="module")
def models():
    return {kind: cw.load(FOLDER / kind) for kind in KINDS}


@pytest.mark.parametrize("seed", range(10))
def test_spoiled_files_are_read_or_refused(seed, tmp_path, models):
    assert 0 < read_spoiled_files(seed, tmp_path, models) < 1


if __name__ == "__main__":
    loaded = {kind: cw.load(FOLDER / kind) for kind in KINDS}
    for seed in range(*map(int, sys.argv[1:])):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                read_spoiled_files(seed, Path(scratch), loaded)
            except Exception:
                print(f"seed {seed}: {traceback.format_exc(-2)}")
