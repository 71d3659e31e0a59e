import copy
import math
import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from cellwright.data.streams import Streams
from cellwright.tasks import load
from cellwright.tasks.lm import PRESETS, model, train
from cellwright.tasks.lm.network import Network
from cellwright.tasks.lm.task import LanguageTask
from cellwright.training.learner import Learner

STORED = Path(__file__).parent / "stored_run"


@pytest.fixture(scope="module")
def trained(animals, tmp_path_factory):
    return train(animals, tmp_path_factory.mktemp("run"), quiet=True)


def plain_log_probabilities(language_model, tokens):
    """The distribution after the start and after each token, from the stored weights on torch.nn."""
    network = Network(language_model.settings, len(language_model.vocabulary), "torch").eval()
    network.load_state_dict(language_model.network.state_dict())
    ids = torch.tensor([language_model.vocabulary.tokens.index(token) for token in ["\n", *tokens]])
    hidden, _ = network.recurrent(network.embedding(ids))
    return (hidden @ network.output_weight.T + network.output_bias).log_softmax(-1).detach()


@pytest.mark.parametrize(("cell", "clip"), [("lstm", 0.5), ("lstm", 100), ("gru", 0.5), ("rnn", 0.5)])
def test_updates_equal_the_recipe_written_out_in_plain_pytorch(cell, clip):
    settings = replace(PRESETS["zaremba-small"], cell=cell, hidden_size=16, clip=clip)
    tokens = np.random.default_rng(0).integers(30, size=4 * 15)
    streams = Streams(tokens, 0, count=4, unroll=5)
    learner = Learner(LanguageTask(settings, 30, streams, streams), settings)

    embedding, recurrent = nn.Embedding(30, 16), getattr(nn, cell.upper())(16, 16, 2)
    output = nn.Linear(16, 30)
    embedding.load_state_dict(learner.model.embedding.state_dict())
    recurrent.load_state_dict(learner.model.recurrent.state_dict())
    output.load_state_dict({"weight": learner.model.output_weight, "bias": learner.model.output_bias})
    recurrent.bias_hh_l0.requires_grad = recurrent.bias_hh_l1.requires_grad = cell == "gru"
    plain = nn.ModuleList([embedding, recurrent, output])
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.7)
    inputs, targets = (torch.tensor(ids).view(4, 15).T for ids in ([0, *tokens[:-1]], tokens))

    state = None
    for window, x, y in zip(streams.windows(), inputs.split(5), targets.split(5), strict=True):
        hidden, state = recurrent(embedding(x), state)
        state = tuple(part.detach() for part in state) if cell == "lstm" else state.detach()
        loss = sum(nn.functional.cross_entropy(output(hidden[t]), y[t]) for t in range(5))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(plain.parameters(), clip)
        optimizer.step()
        assert learner.step(window, 0.7).objective.item() == pytest.approx(loss.item(), rel=1e-4)

    ours = learner.model
    torch.testing.assert_close(
        [ours.embedding.weight, ours.output_weight, ours.output_bias, *ours.recurrent.parameters()],
        [embedding.weight, output.weight, output.bias, *recurrent.parameters()],
        rtol=1e-4,
        atol=1e-5,
    )


@pytest.mark.parametrize(("size", "millions"), [("small", 4.65), ("medium", 19.8), ("large", 66.0)])
def test_presets_have_the_papers_sizes(size, millions):
    with torch.device("meta"):
        network = Network(PRESETS[f"zaremba-{size}"], 10_000)
    count = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
    assert count / 1e6 == pytest.approx(millions, rel=2e-3)


def test_presets_draw_every_trained_parameter_uniformly():
    torch.manual_seed(0)
    for parameter in Network(PRESETS["zaremba-small"], 500).parameters():
        assert parameter.abs().max().item() == pytest.approx(0.1 * parameter.requires_grad, rel=0.02)


def test_default_training_comes_close_to_the_entropy_of_the_source(trained, animals):
    # Without memory of the first word, the least possible is 2 ** (6 / 6).
    assert trained.perplexity(animals) == pytest.approx(2 ** (4 / 6), rel=0.05)


def test_evaluation_scores_every_token_and_counts_unknown_ones(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "_SCORED_AT_ONCE", 4)
    file = tmp_path / "test.txt"
    file.write_text("owl sees the blue owl\nfox hears the red yak")
    tokens = ["owl", "sees", "the", "<unk>", "owl", "\n", "fox", "hears", "the", "red", "<unk>", "\n"]
    expected = plain_log_probabilities(trained, tokens)
    loss = -sum(expected[t, trained.vocabulary.tokens.index(token)].item() for t, token in enumerate(tokens))
    assert trained.evaluate(file) == pytest.approx(
        {"loss": loss / 12, "perplexity": math.exp(loss / 12), "tokens": 12, "unknown_tokens": 2}, rel=1e-4
    )


def test_evaluation_in_pieces_loses_only_the_context_at_their_starts(trained, animals):
    assert trained.evaluate(animals, batch_size=7) == pytest.approx(trained.evaluate(animals), rel=0.03)


def test_generation_remembers_the_prompt(trained):
    for name in "owl", "newt":
        prompt = f"{name} sees the red"
        assert trained.generate(prompt, length=2, temperature=0) == f"{prompt} {name}\n"


def test_generation_is_repeatable_and_follows_the_grammar(trained):
    text = trained.generate(length=60, temperature=0.3, seed=1)
    assert re.fullmatch(r"((\w+) (sees|hears) the (red|grey) \2\n){10}", text)
    assert text == trained.generate(length=60, temperature=0.3, seed=1)
    assert text != trained.generate(length=60, temperature=0.3, seed=2)


def test_samples_follow_the_tempered_distribution_over_the_top_k():
    logits, generator = torch.tensor([1.0, 0.1, 4.0, 9.0]).log(), torch.Generator().manual_seed(0)
    counts = Counter(model._sample(logits, 2.0, 3, generator) for _ in range(3000))
    assert [counts[i] / 3000 for i in range(4)] == pytest.approx([1 / 6, 0, 2 / 6, 3 / 6], abs=0.025)


def test_the_unknown_token_is_never_generated(trained):
    biased = copy.deepcopy(trained)
    biased.network.output_bias.data[biased.vocabulary.unknown] = 50
    assert "<unk>" not in biased.generate(length=20, seed=0)


def test_a_run_in_format_1_still_opens_and_resumes(tmp_path):
    stored = load(STORED / "format-1")
    assert stored.evaluate(STORED / "text.txt")["bits_per_character"] == pytest.approx(3.3958, abs=1e-3)
    shutil.copytree(STORED / "format-1", tmp_path / "run")
    resumed = train(STORED / "text.txt", tmp_path / "run", resume=True, max_steps=80, quiet=True)
    assert resumed.perplexity(STORED / "text.txt") < stored.perplexity(STORED / "text.txt")
