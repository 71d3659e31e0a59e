import copy
import math
import random
import re
import shutil
import string
from collections import Counter
from dataclasses import replace
from pathlib import Path

import layer_tools
import numpy as np
import pytest
import torch
from torch import nn

from cellwright.data.corpus import Corpus, detokenize
from cellwright.data.spelling import Alphabet
from cellwright.data.streams import Streams
from cellwright.data.vocabulary import Vocabulary
from cellwright.errors import InputError, RunError
from cellwright.tasks import load
from cellwright.tasks.lm import PRESETS, model, preparation, train
from cellwright.tasks.lm.lexicon import Lexicon, Reader, Text
from cellwright.tasks.lm.network import Network
from cellwright.tasks.lm.softmax import Sampler, TwoLevelSoftmax
from cellwright.tasks.lm.task import LanguageTask
from cellwright.tasks.lm.unknown import SpellingModel
from cellwright.tasks.settings.cells import BUILT_IN, resolve
from cellwright.tasks.settings.lm import Settings
from cellwright.training.learner import Learner

STORED = Path(__file__).parents[1] / "stored_run"
PAPERS = [name for name in PRESETS if name != "fast"]


@pytest.fixture(scope="module")
def trained(animals, tmp_path_factory):
    return train(animals, tmp_path_factory.mktemp("run"), quiet=True)


def lexicon_of(size, alphabet=None):
    return Lexicon(Vocabulary(["<unk>", "\n", *map(str, range(size - 2))]), alphabet)


def plain_log_probabilities(language_model, tokens):
    """The distribution after the start and after each token, from the stored weights on torch.nn."""
    network = Network(language_model.settings, language_model.lexicon, "torch").eval()
    network.load_state_dict(language_model.network.state_dict())
    ids = torch.tensor([language_model.vocabulary.tokens.index(token) for token in ["\n", *tokens]])
    hidden, _ = network.recurrent(network.embedding(ids))
    hidden = hidden * (1 if network.sharpness is None else network.sharpness)
    return (hidden @ network.output_weight.T + network.output_bias).log_softmax(-1).detach()


@pytest.mark.parametrize(("cell", "clip"), [("lstm", 0.5), ("lstm", 100), ("gru", 0.5), ("rnn", 0.5)])
def test_updates_equal_the_recipe_written_out_in_plain_pytorch(cell, clip):
    settings = replace(PRESETS["zaremba-small"], cell=cell, hidden_size=16, clip=clip)
    tokens = np.random.default_rng(0).integers(30, size=4 * 15)
    lexicon = lexicon_of(30)
    text = Text(Streams(tokens, count=4, unroll=5), Reader(lexicon, lexicon.vocabulary.tokens))
    learner = Learner(LanguageTask(settings, lexicon, text, text, torch.ones(30)), settings)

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
    for window, x, y in zip(text.batches(), inputs.split(5), targets.split(5), strict=True):
        hidden, state = recurrent(embedding(x), state)
        state = tuple(part.detach() for part in state) if cell == "lstm" else state.detach()
        loss = sum(nn.functional.cross_entropy(output(hidden[t]), y[t]) for t in range(5))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(plain.parameters(), clip)
        optimizer.step()
        assert learner.step(window, 0.7)[0] / 4 == pytest.approx(loss.item(), rel=1e-4)

    ours = learner.model
    torch.testing.assert_close(
        [ours.embedding.weight, ours.output_weight, ours.output_bias, *ours.recurrent.parameters()],
        [embedding.weight, output.weight, output.bias, *recurrent.parameters()],
        rtol=1e-4,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("preset", "millions"), list(zip(PAPERS, [4.65, 19.8, 66.0, 5.31, 19.37], strict=True))
)
def test_presets_have_the_papers_sizes(preset, millions):
    alphabet = Alphabet(string.ascii_letters[:47]) if PRESETS[preset].spelling else None
    with torch.device("meta"):
        network = Network(PRESETS[preset], lexicon_of(10_000, alphabet))
    count = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
    assert count / 1e6 == pytest.approx(millions, rel=2e-3)


def test_a_sampled_softmax_estimates_the_denominator_without_bias():
    torch.manual_seed(0)
    sampler, logits, targets = (
        Sampler(5000 / torch.arange(1, 501), 100),
        torch.randn(500),
        torch.tensor([499, 3, 499]),
    )
    draws = [sampler.draw(targets) for _ in range(2000)]
    assert all(
        torch.equal(tokens[places], targets) and not offsets[places].any()
        for tokens, offsets, places in draws
    )
    assert np.mean([len(tokens) for tokens, *_ in draws]) == pytest.approx(101, abs=1)
    estimates = [(logits[tokens] + offsets).exp().sum() for tokens, offsets, _ in draws]
    assert np.mean(estimates) == pytest.approx(logits.exp().sum().item(), rel=0.015)


@pytest.mark.parametrize("options", [{}, {"tied": False}, {"spelling": True}])
def test_a_sampled_softmax_learns_as_the_full_one_does(animals, tmp_path, options):
    options = options | {"hidden_size": 32, "epochs": 6, "quiet": True}
    full, sampled = (
        train(animals, tmp_path / str(n), samples=n, **options).perplexity(animals) for n in (0, 3)
    )
    assert sampled == pytest.approx(full, rel=0.05)


def test_the_penalties_have_the_gradients_of_their_formulas():
    settings = Settings(hidden_size=8, dropout=0.0, activation_penalty=2.0, change_penalty=3.0)
    ours, plain = Network(settings, lexicon_of(30)), Network(settings, lexicon_of(30), "torch")
    plain.load_state_dict(ours.state_dict())
    inputs, targets = torch.randint(30, (2, 5, 4))
    ours(inputs, targets, ())[0].mean(1).sum().backward()
    h = plain.recurrent(plain.embedding(inputs))[0]
    losses = nn.functional.cross_entropy(plain.logits(h).flatten(0, 1), targets.flatten(), reduction="sum")
    (losses / 4 + (2 * h.square().sum() + 3 * (h[1:] - h[:-1]).square().sum()) / (4 * 8)).backward()
    torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (ours, plain)))


def test_word_dropout_takes_whole_words_and_locked_dropout_whole_columns():
    torch.manual_seed(0)
    words = torch.arange(100).repeat(6, 1)
    dropped = Network(Settings(dropout=0.0, word_dropout=0.3), lexicon_of(100)).embed(words) == 0
    assert (dropped == dropped[:1, :, :1]).all() and 0.15 < dropped.float().mean() < 0.45
    network = Network(Settings(dropout=0.0, input_dropout=0.3, locked_dropout=True), lexicon_of(100))
    dropped = network.embed(words) == 0
    assert (dropped == dropped[:1]).all() and dropped.float().mean() == pytest.approx(0.3, abs=0.02)
    assert network.eval().embed(words).all()


def test_calibration_finds_the_sharpness_that_drew_the_text(trained, tmp_path):
    flatter = copy.deepcopy(trained)
    flatter.network.sharpness.fill_(0.87)
    (tmp_path / "text").write_text(flatter.generate("", length=8000, seed=0))
    text = preparation.scoring_text(Corpus.read(tmp_path / "text", "word", "utf-8"), trained.lexicon, 4)
    flatter.network.sharpness.fill_(1.0)
    flatter.network.calibrate(text)
    assert flatter.network.sharpness.item() == pytest.approx(0.87, abs=0.04)


def test_presets_draw_every_trained_parameter_uniformly():
    torch.manual_seed(0)
    for parameter in Network(PRESETS["zaremba-small"], lexicon_of(500)).parameters():
        assert parameter.abs().max().item() == pytest.approx(0.1 * parameter.requires_grad, rel=0.02)


@pytest.mark.slow
def test_default_training_comes_close_to_the_entropy_of_the_source(trained, animals):
    # Without memory of the first word, the least possible is 2 ** (6 / 6).
    assert trained.perplexity(animals) == pytest.approx(2 ** (4 / 6), rel=0.05)


def test_evaluation_scores_every_token_and_counts_unknown_ones(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "SCORED_AT_ONCE", 4)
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


def test_samples_follow_the_tempered_distribution_over_the_top_k(trained):
    best, numbers = plain_log_probabilities(trained, ["owl"])[-1].topk(3)
    expected = {
        trained.vocabulary.tokens[n]: p for n, p in zip(numbers, (best / 6).softmax(0).tolist(), strict=True)
    }
    texts = (trained.generate("owl", length=1, temperature=6.0, top_k=3, seed=seed) for seed in range(500))
    shares = {token: count / 500 for token, count in Counter(t[3:].strip(" ") for t in texts).items()}
    assert shares == pytest.approx(expected, abs=0.07)


@pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"layers": 2, "input_noise": 0.1, "recurrent_dropout": 0.2, "tied": False},
        {"spelling": True, "filters": 2, "widest_filter": 2, "softmax": "two-level"},
        {"cell": f"{Path(layer_tools.__file__)}:Minimal"},
        *(pytest.param({"cell": cell, "layers": 2}, marks=pytest.mark.slow) for cell in BUILT_IN),
    ],
    ids=lambda options: "-".join(map(str, options.values()))[-30:],
)
def test_the_kernel_generates_what_the_layers_predict_and_is_traced_once(options, monkeypatch):
    torch.manual_seed(0)
    settings = Settings(hidden_size=8, **options | {"cell": resolve(options.get("cell", "lstm"))})
    untrained = model.LanguageModel(
        settings, lexicon_of(30, Alphabet("012") if settings.spelling else None).as_json()
    )
    network = untrained.network.eval()
    for _ in range(2):  # the second time with other weights
        for parameter in network.parameters():
            nn.init.uniform_(parameter, -1, 1)
        for prompt in ["\n"], ["\n", "7", "new"]:
            tokens = list(prompt)
            for _ in range(8):
                hidden = network.recurrent(untrained.embed(tokens))[0]
                tokens.append(untrained.vocabulary.tokens[1 + network.logits(hidden[-1])[1:].argmax()])
            text = untrained.generate(" ".join(prompt[1:]), length=8, temperature=0)
            assert text == detokenize(tokens[1:], "word")
        monkeypatch.setattr("cellwright.scanning.traces.trace_open", None)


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


def test_each_sentence_is_scored_on_its_own(trained, monkeypatch):
    monkeypatch.setattr(preparation, "SCORED_AT_ONCE", 9)
    sentences = ["owl sees the red owl", "", "fox yak", "owl sees " * 7, "owl sees the red fox"]
    scores = trained.predict(sentences)
    (spelling,) = SpellingModel(trained.vocabulary.tokens[2:]).log_probabilities(["yak"])
    for sentence, score in zip(sentences, scores, strict=True):
        tokens = [*sentence.replace("yak", "<unk>").split(), "\n"]
        expected = plain_log_probabilities(trained, tokens)[
            range(len(tokens)), trained.vocabulary.encode(tokens)
        ]
        total = expected.sum().item() + spelling * sentence.count("yak")
        assert score == pytest.approx((total, len(tokens), sentence.count("yak")), rel=1e-4)
    assert trained.predict(sentences[0]).perplexity < scores[-1].perplexity


def test_the_spelling_model_is_witten_bell_smoothing():
    known = ["the", "then", "other", "a", "caf\xe9", "\U0001f600"]
    seen = Counter(f"  {w} "[i - n : i + 1] for w in known for i in range(2, len(w) + 3) for n in range(3))

    def chance(gram):
        if not gram:
            return 1 / 0x110000
        others = [count for other, count in seen.items() if other[:-1] == gram[:-1]]
        lower = chance(gram[1:])
        return (seen[gram] + len(others) * lower) / (sum(others) + len(others)) if others else lower

    words = ["there", "x", "xqz", "\U0001f600\ud800", "at"]
    expected = [sum(math.log(chance(f"  {w} "[i : i + 3])) for i in range(len(w) + 1)) for w in words]
    assert SpellingModel(known).log_probabilities(words) == pytest.approx(expected)


def test_gibberish_is_less_likely_than_sentences_even_where_most_words_are_new(tmp_path):
    draw = random.Random(0)
    names = ["".join(draw.choices(["an", "to", "mi", "ra", "el", "su"], k=5)) for _ in range(1200)]
    lines = [" ".join(draw.choice([name, name, name[:4]]) for name in names[n::300]) for n in range(300)]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    learned = train(tmp_path / "text.txt", tmp_path / "run", hidden_size=16, max_steps=30, quiet=True)
    gibberish, *real = learned.predict(["xqz vbn plk wrt", "anto mira elsu toan", "mitoan rael suan anra"])
    assert gibberish.unknown_tokens == 4 and real[1].unknown_tokens == 1
    assert all(gibberish.log_probability < each.log_probability for each in real)
    assert learned.predict("<unk> <unk> <unk> <unk>").log_probability > real[0].log_probability


def test_keep_is_refused_with_its_reason(cellwright):
    status, out, err = cellwright("predict --keep id", STORED / "lm", STORED / "text.txt")
    assert status == 1 and not out and "scores whole lines" in err


def test_an_unknown_character_is_one_of_unicodes():
    untrained = model.LanguageModel(Settings(unit="char", hidden_size=8), lexicon_of(12).as_json())
    untrained.network.eval()
    charged = untrained.predict("1x2y").log_probability
    untrained.lexicon = untrained.lexicon._replace(charges_unknown=False)
    assert charged == pytest.approx(untrained.predict("1x2y").log_probability - 2 * math.log(0x110000))


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 3}])
def test_generation_refuses_logits_that_are_not_finite(trained, options):
    for value in math.nan, math.inf:
        broken = copy.deepcopy(trained)
        broken.network.output_bias.data[3] = value
        with pytest.raises(RunError, match="logits are not finite"):
            broken.generate(length=5, **options)


@pytest.mark.parametrize("name", ["length", "top_k", "seed"])
def test_generation_takes_only_whole_numbers(trained, name):
    for value in 2.5, 3.0, "3", True, math.nan:
        with pytest.raises(InputError, match="a whole number"):
            trained.generate(**{name: value})
    assert trained.generate(**{"seed": 1, name: np.int64(3)}) == trained.generate(**{"seed": 1, name: 3})


@pytest.mark.parametrize("tokens", [3, 10, 16, 17])
def test_the_two_level_softmax_is_a_distribution_and_its_loss_agrees(tokens):
    torch.manual_seed(0)
    softmax, hidden, targets = TwoLevelSoftmax(5, tokens), torch.randn(12, 5), torch.randint(tokens, (12,))
    everything = torch.stack([softmax.log_probabilities(row) for row in hidden])
    torch.testing.assert_close(everything.exp().sum(1), torch.ones(12))
    losses = softmax(hidden, targets), -everything[range(12), targets]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), list(softmax.parameters())) for each in losses)
    )


def test_a_character_aware_model_learns_and_reads_unseen_spellings(animals, tmp_path):
    options = {"spelling": True, "filters": 4, "softmax": "two-level", "hidden_size": 64, "dropout": 0.0}
    train(animals, tmp_path, epochs=16, learning_rate=0.005, quiet=True, **options)
    aware = load(tmp_path)
    assert aware.perplexity(animals) == pytest.approx(2 ** (4 / 6), rel=0.05)
    assert aware.generate("owl sees the red", length=1, temperature=0) == "owl sees the red owl"
    assert aware.predict("owll sees") != aware.predict("foxx sees")  # both are outside the vocabulary


def test_large_vocabularies_get_the_two_level_softmax(animals, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "_LARGEST_FULL_SOFTMAX", 5)
    train(animals, tmp_path, max_steps=1, hidden_size=16, quiet=True)
    assert load(tmp_path).settings.softmax == "two-level"


def test_training_starts_from_pretrained_vectors(animals, tmp_path):
    (tmp_path / "vectors.txt").write_text("owl 1 2 3\nfox -1 0 1\n")
    options = {"vectors": tmp_path / "vectors.txt", "max_steps": 1, "learning_rate": 1e-9, "quiet": True}
    started = train(animals, tmp_path / "run", **options)
    torch.testing.assert_close(started.embed(["owl", "fox"]), torch.tensor([[1.0, 2, 3], [-1, 0, 1]]))


@pytest.mark.parametrize("cell", ["lstm-fgr", "sru", "slstm", "indrnn"])
def test_cells_with_any_kind_of_state_train_and_generate(animals, tmp_path, cell):
    assert cell in BUILT_IN
    options = {"hidden_size": 16, "input_noise": 0.1, "learning_rate": 0.03, "epochs": 2, "quiet": True}
    learned = train(animals, tmp_path, cell=cell, **options)
    assert learned.perplexity(animals) < 7
    assert learned.generate(length=5, seed=0) == load(tmp_path).generate(length=5, seed=0)


def test_a_users_cell_is_executed_only_when_named(animals, tmp_path):
    file, run, witness = tmp_path / "mine.py", tmp_path / "run", tmp_path / "executed"
    source = (Path(__file__).parents[1] / "samples/minimal.py").read_text()
    file.write_text(f"{source}\nopen({str(witness)!r}, 'w').close()\n")
    own = train(animals, run, cell=f"{file}:Minimal", hidden_size=16, max_steps=3, quiet=True)
    witness.unlink()
    for reopen in lambda: load(run), lambda: train(animals, run, resume=True):
        with pytest.raises(RunError, match="name the cell again"):
            reopen()
    assert not witness.exists()
    with pytest.raises(RunError, match="not gru"):
        load(run, "gru")
    moved = file.rename(tmp_path / "moved.py")
    assert load(run, f"{moved}:Minimal").perplexity(animals) == own.perplexity(animals)
    resumed = train(animals, run, cell=f"{moved}:Minimal", resume=True, max_steps=40, quiet=True)
    assert resumed.perplexity(animals) < own.perplexity(animals)


def test_a_cell_may_import_its_neighbours_and_have_several_states_and_tied_weights(animals, tmp_path):
    (tmp_path / "cell_widths.py").write_text("MEMORY = 3")
    (tmp_path / "mine.py").write_text(
        """
import torch
from cell_widths import MEMORY

class Mine(torch.nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.remember = torch.nn.Linear(input_size, MEMORY)
        self.recall = self.again = torch.nn.Linear(hidden_size + MEMORY, hidden_size)

    def initial_state(self, batch):
        return torch.zeros(batch, self.recall.out_features), torch.zeros(batch, MEMORY)

    def forward(self, x, state):
        return self.again(torch.cat(state, -1)).tanh(), self.remember(x)
"""
    )
    cell, run = f"{tmp_path}/mine.py:Mine", tmp_path / "run"
    train(animals, run, cell=cell, hidden_size=8, max_steps=1, quiet=True)
    resumed = train(animals, run, cell=cell, resume=True, max_steps=2, quiet=True)
    assert load(run, cell).predict("owl sees") == resumed.predict("owl sees")


def test_a_faulty_cell_is_refused_before_anything_is_written(animals, tmp_path):
    with pytest.raises(InputError, match=r"TypeError.*forward\(x, state\)"):
        train(animals, tmp_path / "run", cell=nn.Linear, quiet=True)
    assert not (tmp_path / "run").exists()
