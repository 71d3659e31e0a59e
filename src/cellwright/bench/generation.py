"""One case of the `generate` suite: sampling from a default language model with random weights."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from cellwright.bench.on_torch import without_onednn
from cellwright.bench.problem import Contender, Problem, product_flops
from cellwright.data.corpus import LINE_END
from cellwright.data.vocabulary import UNKNOWN, Vocabulary
from cellwright.tasks.lm import LanguageModel
from cellwright.tasks.lm.lexicon import Lexicon
from cellwright.tasks.lm.network import Network
from cellwright.tasks.settings.lm import Settings

_CHECKED_TOKENS = 20


def ours(problem: Problem) -> Contender:
    model = _model(problem)
    return _contender(
        problem, lambda length, temperature: model.generate(length=length, temperature=temperature)
    )


def stock(problem: Problem) -> Contender:
    return _stepped(problem, contextlib.nullcontext)


def stock_without_onednn(problem: Problem) -> Contender:
    return _stepped(problem, without_onednn)


def flops(problem: Problem) -> int:
    network: Any = _model(problem).network
    return product_flops(
        problem.case.shape.steps, [*network.recurrent.parameters(), network.output_weight], False
    )


def _model(problem: Problem) -> LanguageModel:
    torch.manual_seed(0)
    case = problem.case
    unit, count = ("char", 65) if case.work == "characters" else ("word", 10_000)
    tokens = [UNKNOWN, LINE_END, *[chr(ord("一") + number) for number in range(count - 2)]]
    model = LanguageModel(
        Settings.choose(None, {"unit": unit, "cell": case.cell}), Lexicon(Vocabulary(tokens)).as_json()
    )
    model.network.eval()
    return model


def _stepped(problem: Problem, setting: Callable[[], Any]) -> Contender:
    model = _model(problem)
    network, tokens = Network(model.settings, model.lexicon, "torch").eval(), model.vocabulary.tokens
    network.load_state_dict(model.network.state_dict())

    @torch.no_grad()
    def generate(length: int, temperature: float) -> str:
        token, state, drawn = torch.tensor([[tokens.index(LINE_END)]]), None, []
        with setting():
            for _ in range(length):
                hidden, state = network.recurrent(network.embedding(token), state)
                logits = network.logits(hidden[0])
                logits[0, model.vocabulary.unknown] = -torch.inf
                token = (
                    (logits / temperature).softmax(-1).multinomial(1)
                    if temperature
                    else logits.argmax(-1, True)
                )
                drawn.append(tokens[int(token)])
        return "".join(drawn)

    return _contender(problem, generate)


def _contender(problem: Problem, generate: Callable[[int, float], str]) -> Contender:
    def read(_: str) -> list[Any]:
        """Draws differ, but the likeliest tokens must agree."""
        likeliest = generate(_CHECKED_TOKENS, 0).replace(" ", "")
        return [[ord(token) - ord("一")] for token in likeliest]

    return Contender(lambda: generate(problem.case.shape.steps, 1), read)
