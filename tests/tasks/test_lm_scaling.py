from dataclasses import asdict, replace
from itertools import pairwise

import pytest

from cellwright.tasks.lm import PRESETS, Settings, train
from cellwright.tasks.lm.scaling import scaled


def for_text(tokens, preset=None, vocabulary=10_000, inherited=False, **options):
    settings = replace(Settings.choose(preset, options), softmax="full")
    return scaled(settings, tokens, vocabulary, {*options, *settings.of_preset(preset)}, inherited)


@pytest.mark.parametrize("unit", ["word", "char"])
def test_a_longer_text_gets_a_wider_network_with_fewer_epochs_and_less_dropout(unit):
    rows = [for_text(10**power, unit=unit) for power in range(1, 11)]
    for name, sign in ("hidden_size", 1), ("epochs", -1), ("dropout", -1), ("weight_decay", -1):
        values = [sign * getattr(row, name) for row in rows]
        # Rounding the width and the epochs moves the dropout a little.
        assert all(a <= b + 0.02 for a, b in pairwise(values)) and values[0] < values[-1]


@pytest.mark.parametrize("unit", ["word", "char"])
def test_only_the_settings_declared_as_scaled_change(unit):
    plain, fitted = asdict(Settings.choose(None, {"unit": unit})), asdict(for_text(10**6, unit=unit))
    changed = {name for name in plain if plain[name] != fitted[name]}
    assert "schedule" in changed and changed <= {*Settings.scaled, "softmax"}


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"fast"}))
def test_a_papers_preset_is_the_same_on_any_text(preset):
    assert for_text(5000, preset) == for_text(10**8, preset) == replace(PRESETS[preset], softmax="full")


def test_what_is_given_stays_and_the_rest_adapts_to_it():
    usual, long, wide = (
        for_text(10**6, **options) for options in ({}, {"epochs": 80}, {"hidden_size": 1024})
    )
    assert (long.epochs, wide.hidden_size) == (80, 1024)
    assert min(long.dropout, wide.dropout) > usual.dropout and wide.learning_rate < usual.learning_rate
    assert for_text(10**6, embedding_size=256).shares_embedding


@pytest.mark.parametrize("option", [{"decay": 4.0}, {"patience": 5}, {"schedule": "steps"}])
def test_an_option_of_the_plateau_schedule_chooses_it(option):
    settings = for_text(10**6, **option)
    assert (settings.schedule, settings.epochs, settings.learning_rate) == ("steps", 40, 3e-3)


@pytest.mark.parametrize(
    "options", [{"cell": "irnn"}, {"cell": "mingru"}, {"spelling": True}, {"vectors": "glove.txt"}]
)
def test_other_networks_keep_the_cautious_settings(options):
    expected = Settings(softmax="full", samples=1500, calibrate=True, random_start=True, **options)
    assert for_text(10**6, **options) == expected


def test_without_auto_the_defaults_are_the_plain_ones():
    assert for_text(10**7, auto=False) == Settings(auto=False, softmax="full")


def test_an_inherited_run_keeps_its_network_and_learns_gently():
    earlier = for_text(10**5)
    gentle = {"schedule": "steps", "learning_rate": 3e-3, "weight_decay": 0.1, "embedding_rate": 1.0}
    assert scaled(earlier, 10**4, 10_000, set(), inherited=True) == replace(earlier, batch_size=4, **gentle)


@pytest.mark.parametrize("first", [False, True])
def test_a_run_may_gain_or_lose_its_calibration(animals, tmp_path, first):
    train(animals, tmp_path / "first", hidden_size=4, calibrate=first, max_steps=1, quiet=True)
    options = {"start_from": tmp_path / "first", "calibrate": not first, "max_steps": 1, "quiet": True}
    assert (train(animals, tmp_path / "second", **options).network.sharpness is None) == first


@pytest.mark.parametrize(("stand_in", "kept"), [("<unk>", True), ("other", False)])
def test_a_text_with_its_own_unknown_token_keeps_its_rarest_words(tmp_path, stand_in, kept):
    (tmp_path / "text").write_text("rare\n" + f"a {stand_in} b\n" * 300)
    model = train(tmp_path / "text", tmp_path / "run", valid=tmp_path / "text", max_steps=1, quiet=True)
    assert ("rare" in model.vocabulary.tokens) == kept
