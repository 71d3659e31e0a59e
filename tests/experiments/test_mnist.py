import gzip
import json
import struct

import numpy as np
import pytest

from cellwright.data.idx import Images, read_images
from cellwright.errors import InputError
from cellwright.experiments import mnist
from cellwright.experiments.settings.trials import MnistSettings

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"

pytestmark = pytest.mark.slow


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def stripes(count):
    """Noisy images of 3 by 4 pixels, whose label is the row that is bright."""
    random = np.random.default_rng(count)
    labels, pixels = random.integers(3, size=count, dtype=np.uint8), random.integers(90, size=(count, 3, 4))
    pixels[np.arange(count), labels] += 160
    return Images(pixels.astype(np.uint8), labels)


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for part, (pixels, labels) in ("train", stripes(300)), ("t10k", stripes(70)):
        (folder / f"{part}-images-idx3-ubyte").write_bytes(idx(pixels))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    return folder


@pytest.mark.parametrize("name", [IMAGES, f"{IMAGES}.gz", "Train-Images.idx3-ubyte"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_files_are_read_as_people_have_them(data, name, pack):
    (data / IMAGES).unlink()
    (data / name).write_bytes(pack(idx(stripes(300).pixels)))
    assert all(map(np.array_equal, read_images(data, "train"), stripes(300)))


@pytest.mark.parametrize(
    "name, damage, cause",
    [
        (IMAGES, None, f"has no {IMAGES}"),
        (IMAGES, lambda _: b"<html>404 Not Found</html>", "not an IDX file of images"),
        (IMAGES, lambda good: good[:9], "not an IDX file"),
        (IMAGES, lambda good: good[:-1], "fewer than the 3,600 values"),
        (IMAGES, lambda good: good + b"\0", "more than the 3,600 values"),
        (IMAGES, lambda good: good[:4] + b"\xff" * 12, "header that declares"),
        (IMAGES, lambda good: gzip.compress(good)[:-20], "not a whole gzip file"),
        (LABELS, lambda _: idx(stripes(70).labels), "70 labels for the 300 images"),
    ],
)
def test_a_faulty_file_is_named_with_its_source(data, name, damage, cause):
    (data / name).write_bytes(damage((data / name).read_bytes())) if damage else (data / name).unlink()
    with pytest.raises(InputError, match=f"{cause}.*yann.lecun.com"):
        read_images(data, "train")


def test_the_published_files(data_dir):
    pixels, labels = read_images(data_dir / "mnist", "t10k")
    assert pixels.shape == (10_000, 28, 28) and labels[:5].tolist() == [7, 2, 1, 0, 4]


def test_every_image_has_the_same_permutation():
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    plain, permuted = (
        (255 * mnist.as_sequences(pixels, p)[..., 0].T).round().tolist() for p in (False, True)
    )
    assert plain == pixels.reshape(2, 12).tolist()
    assert sorted(permuted[0]) == plain[0] != permuted[0]
    assert permuted[1] == [value + 12 for value in permuted[0]]


def test_a_pass_sees_each_training_image_once_and_no_held_out_one():
    train = Images(np.zeros((50, 1, 1), np.uint8), np.arange(50, dtype=np.uint8))
    task = mnist.Pixels(
        "rnn", MnistSettings(epochs=5, held_out=10, batch_size=2, learning_rate=1), train, train
    )
    batches = [batch for epoch in range(4) for batch in task.batches(epoch, 0, slice(None))]
    seen = np.concatenate([labels for _, labels in batches]).reshape(2, 40)
    assert set(seen[0]) == set(seen[1]) == set(range(50)) - set(task.held_out) and len(task.held_out) == 10
    assert seen[0].tolist() != seen[1].tolist()
    assert next(task.batches(3, 4, slice(None)))[1].tolist() == batches[34][1].tolist()


def test_validation_does_not_depend_on_stale_statistics():
    settings = MnistSettings(held_out=44, hidden_size=8, layers=2, epochs=1)
    task = mnist.Pixels("indrnn", settings, stripes(300), stripes(70))
    network = task.build_model().eval()
    scores = task.validate(network)
    for statistic in network.buffers():
        statistic.add_(5)
    assert task.validate(network) == pytest.approx(scores, rel=1e-3)
    assert not any(module.training for module in network.modules())


def test_the_command_learns_scores_and_adds_cells(cellwright, data, tmp_path):
    command = f"experiment mnist {data} --permuted --held-out 44 --hidden-size 8 --lr 0.02"
    status, table, _ = cellwright(command, "--cell", "indrnn", "--layers", 2, "--epochs", 10)
    assert status == 0 and "test accuracy" in table
    status, printed, _ = cellwright(command, "--cell", "irnn", "--epochs", 0.5, "--json")
    out, results = tmp_path / "runs/permuted-mnist", json.loads(printed)
    assert results == json.loads((out / "results.json").read_text())
    assert (out / "mnist.png").read_bytes().startswith(b"\x89PNG")
    assert [(row["cell"], row["epochs"]) for row in results["summary"]] == [("indrnn", 10), ("irnn", 0.5)]
    assert results["summary"][0]["test_accuracy"] > 0.9
    pixels, labels = stripes(70)
    for row in results["summary"]:
        answers = mnist.load(out / row["cell"])(mnist.as_sequences(pixels, permuted=True)).argmax(-1)
        assert row["test_accuracy"] == np.mean(answers.numpy() == labels)

    (data / LABELS).write_bytes(idx(stripes(300).labels[::-1]))
    status, _, message = cellwright(command)
    assert status == 1 and "began with other data" in message


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_a_gated_cell_has_chrono_biases_or_le_et_als(data, tmp_path, optimizer):
    chrono = optimizer == "muon"
    options = {"cells": "lstm", "held_out": 44, "hidden_size": 16, "epochs": 0.1, "learning_rate": 1e-9}
    mnist.run(data, tmp_path / "out", optimizer=optimizer, chrono=chrono, quiet=True, **options)
    inputs, forget, *_ = (
        mnist.load(tmp_path / "out/lstm").recurrent.bias_ih_l0.detach().numpy().reshape(4, -1)
    )
    assert forget == pytest.approx(-inputs if chrono else np.ones(16), abs=1e-6)


def test_too_many_held_out_images_are_refused(cellwright, data):
    status, _, message = cellwright(f"experiment mnist {data}")
    assert status == 1 and "--held-out 2000" in message


def test_dropout_that_would_do_nothing_is_refused(cellwright, data):
    status, _, message = cellwright(f"experiment mnist {data} --held-out 44 --cell lstm --dropout 0.2")
    assert status == 1 and "--layers 2 or more" in message


@pytest.mark.parametrize("epochs", [0.5, 4, 10.5, 21])
def test_the_budget_is_the_epochs_asked_for(epochs):
    settings = MnistSettings(epochs=epochs, optimizer="adamw", held_out=100, batch_size=1, learning_rate=1)
    task = mnist.Pixels("rnn", settings, stripes(300), stripes(70))
    assert task.recipe().epochs * task.steps_per_epoch == pytest.approx(200 * epochs, abs=1)
