"""Scans under torch.func, against float64 loops that run one member at a time and use no transform."""

import copy
import functools

import pytest
import torch
from layer_tools import LAYERS, assert_matches, leaves, loss_of
from loop_catalogue import LOOPS, Spike, python_scan, solve, sorted_leaves
from torch import func, nn
from torch.nn.utils.rnn import pack_padded_sequence

import cellwright as cw
from cellwright.scanning.binding import Bound
from cellwright.scanning.memos import Memo
from cellwright.scanning.torch_func import members

pytestmark = pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    """The pass and the batch size of each launch."""
    seen = []

    def noting(original):
        def launch(bound, tensors, *rest):
            seen.append((original.__name__, tensors[0].shape[1]))
            return original(bound, tensors, *rest)

        return launch

    monkeypatch.setattr(Bound, "forward", noting(Bound.forward))
    monkeypatch.setattr(Bound, "backward", noting(Bound.backward))
    return seen


def elman(scan, w, u, x, **options):
    """`w` is a matrix and `u` a vector; both are closed over."""
    start = x.new_ones(x.shape[1], len(u))
    return scan(lambda x, h: torch.tanh(x * u + h @ w.T), x, start, **options)


def loop(step, x, state):
    outputs = [state := step(each, state) for each in x]
    return torch.stack(outputs), state


def arguments(leading=(), dims=(0, 0, 0), batch=3):
    shapes = (4, 4), (4,), (5, batch, 4)
    return [
        torch.randn(shape) / 2 if dim is None else (torch.randn(*leading, *shape) / 2).movedim(0, dim)
        for shape, dim in zip(shapes, dims, strict=True)
    ]


def one_by_one(function, dims, *given):
    """What `vmap` means, in float64."""
    size = next(each.shape[dim] for each, dim in zip(given, dims, strict=True) if dim is not None)
    given = [each.double() if each.is_floating_point() else each for each in given]
    results = [
        leaves(
            function(*[t if dim is None else t.select(dim, i) for t, dim in zip(given, dims, strict=True)])
        )
        for i in range(size)
    ]
    return [torch.stack(each) for each in zip(*results, strict=True)]


def gradients(function, *given):
    given = [each.detach().requires_grad_() for each in given]
    return torch.autograd.grad(loss_of(function(*given)), given, materialize_grads=True)


ours, theirs = functools.partial(elman, cw.scan), functools.partial(elman, loop)
WITHOUT_WEIGHTS = "delta-net", "matrix-lstm", "bucket"
DIMS = [(0, 0, 0), (0, 0, None), (None, None, 0), (None, 1, None), (2, None, 3), (None, None, 2)]


@pytest.mark.parametrize("dims", DIMS)
def test_vmap_and_the_gradients_around_it(dims):
    given, expected = arguments([2], dims), functools.partial(one_by_one, theirs, dims)
    mapped = func.vmap(ours, dims)
    assert_matches(mapped(*given), expected(*given))
    assert_matches(gradients(mapped, *given), gradients(expected, *given))
    assert_matches(
        func.grad(lambda *own: loss_of(mapped(*own)), (0, 1, 2))(*given), gradients(expected, *given)
    )


@pytest.mark.parametrize("dims", DIMS)
@pytest.mark.parametrize("wanted", [(0, 1, 2), (2,)])
def test_gradients_of_each_member(dims, wanted):
    given = arguments([2], dims)
    expected = one_by_one(functools.partial(gradients, theirs), dims, *given)
    actual = func.vmap(func.grad(lambda *own: loss_of(ours(*own)), wanted), dims)(*given)
    assert_matches(actual, [expected[index] for index in wanted])


def test_members_that_share_weights_share_a_launch_and_nothing_is_computed_twice(launches):
    w, u, x = arguments([4], (None, None, 0))
    summed = func.grad(lambda w: loss_of(func.vmap(ours, (None, None, 0))(w, u, x)))
    of_inputs = func.vmap(func.grad(lambda x: loss_of(ours(w, u, x))))
    per_sample = func.vmap(func.grad(lambda w, u, x: loss_of(ours(w, u, x)), (0, 1)), (None, None, 0))
    for function, argument in (summed, w), (of_inputs, x), (functools.partial(per_sample, w, u), x):
        function(argument)  # the first run is checked
        launches.clear()
        function(argument)
        assert launches == [("forward", 12), ("backward", 12)]


@pytest.mark.parametrize("inner, outer", [((None, None, 0), (0, 0, None)), ((0, 0, None), (None, None, 0))])
def test_per_sample_gradients_of_an_ensemble(inner, outer):
    w, u, x = arguments([2])
    expected = one_by_one(
        lambda *own: one_by_one(functools.partial(gradients, theirs), inner, *own), outer, w, u, x
    )
    actual = func.vmap(func.vmap(func.grad(lambda *own: loss_of(ours(*own)), (0, 1, 2)), inner), outer)(
        w, u, x
    )
    assert_matches(actual, expected)
    twice = func.vmap(func.vmap(ours, inner), outer)(w, u, x)
    assert_matches(twice, one_by_one(lambda *own: one_by_one(theirs, inner, *own), outer, w, u, x))


@pytest.mark.parametrize("batch", [2, 8])
@pytest.mark.parametrize("wanted", [0, 2])
def test_jacobians(batch, wanted):
    given = arguments(dims=[None] * 3, batch=batch)
    expected = torch.autograd.functional.jacobian(
        lambda *own: theirs(*own)[1], tuple(t.double() for t in given)
    )
    for chunk_size in None, 5:
        actual = func.jacrev(lambda *own: ours(*own)[1], wanted, chunk_size=chunk_size)(*given)
        assert_matches(actual, expected[wanted])


def test_a_pull_back_may_be_used_again_and_its_results_edited():
    given = arguments(dims=[None] * 3)

    def doubled(function, *own):
        return [each.clone() * 2 for each in function(*own)]

    results, pull_back = func.vjp(lambda *own: [each.mul_(2) for each in ours(*own)], *given)
    for _ in range(2):
        seeds = list(map(torch.randn_like, results))
        assert_matches(pull_back(seeds), func.vjp(functools.partial(doubled, theirs), *given)[1](seeds))


def second_derivative(function):
    return func.grad(
        lambda *own: loss_of(func.grad(lambda *own: loss_of(function(*own)), (0, 2))(*own)), (0, 1)
    )


def tangent_of_pull_back(function):
    def tangent(*own):
        results, pull_back = func.vjp(function, *own)
        return func.jvp(pull_back, (results,), (results,))

    return tangent


def penalty(function):
    def slopes(*own):
        results = func.vmap(function, (None, None, 0))(*own[:2], torch.stack([own[2], -own[2]]))
        return torch.autograd.grad(loss_of(results), own, create_graph=True)

    return functools.partial(gradients, slopes)


def batched_gradients(function):
    def run(w, u, x):
        final = func.vmap(function, (None, None, 0))(w := w.detach().requires_grad_(), u, x[None])[1]
        return torch.autograd.grad(
            final, w, torch.stack([final, final.cos()]).detach(), is_grads_batched=True
        )

    return run


@pytest.mark.parametrize(
    "transform",
    [
        second_derivative,
        lambda f: (
            lambda w, u, x: func.vmap(second_derivative(f), (None, None, 0))(w, u, torch.stack([x, -x]))
        ),
        lambda f: func.jacrev(func.jacrev(lambda *own: loss_of(f(*own)), 1), 1),
        tangent_of_pull_back,
        penalty,
        batched_gradients,
    ],
)
def test_derivatives_of_the_backward_pass(transform):
    given = arguments(dims=[None] * 3)
    assert_matches(transform(ours)(*given), transform(theirs)(*[each.double() for each in given]))


@pytest.mark.parametrize("transform", [func.hessian, func.jacfwd, func.functionalize])
def test_other_transforms_run_as_a_loop(transform):
    w, u, x = arguments(dims=[None] * 3)
    with pytest.warns(cw.SlowCellWarning, match="forward-mode"):
        # Each cell is reported once, so it needs a name of its own.
        cell = type(
            transform.__name__, (), {"__call__": lambda self, x, h: torch.tanh(x * self.u + h @ w.T)}
        )()
        actual = transform(lambda u: setattr(cell, "u", u) or cw.scan(cell, x, torch.ones(3, 4))[1].sum())(u)
    assert_matches(actual, transform(lambda u: theirs(w.double(), u, x.double())[1].sum())(u.double()))


@pytest.mark.parametrize("dims", [(0, 0, 0, 0, 0), (None, None, 0, None, 0), (None, None, None, 0, None)])
@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_and_resets(dims, reverse):
    lengths, resets = torch.tensor([[5, 0, 3], [2, 4, 5]]), torch.rand(2, 5, 3) < 0.3
    given = (
        *arguments([2], dims[:3]),
        lengths if dims[3] == 0 else lengths[0],
        resets if dims[4] == 0 else resets[0],
    )

    def run(w, u, x, lengths, resets):
        return ours(w, u, x, lengths=lengths, resets=resets, reverse=reverse)

    def with_slopes(*own):
        return (
            run(*own),
            func.grad(lambda *own: loss_of(run(*own)), (0, 1, 2))(*own),
            second_derivative(run)(*own),
        )

    actual = func.vmap(with_slopes, dims)(*given)
    with cw.backend("reference"):
        assert_matches(actual, one_by_one(with_slopes, dims, *given))


def converted(kind):
    return lambda *sizes, **options: cw.convert(kind(*sizes, **options))


ALL_LAYERS = LAYERS | {"nn.LSTM": converted(nn.LSTM), "nn.GRU": converted(nn.GRU)}


@pytest.mark.parametrize("name", ALL_LAYERS)
def test_an_ensemble_of_layers(name):
    models = [ALL_LAYERS[name](4, 6, bidirectional=True, batch_first=True) for _ in range(3)]
    weights, x = func.stack_module_state(models)[0], torch.randn(2, 5, 4)
    base = copy.deepcopy(models[0]).to("meta")
    results = func.vmap(lambda own: func.functional_call(base, own, x))(weights)
    with cw.backend("reference"):
        each_alone = [leaves(model.double()(x.double())) for model in models]
    expected = [torch.stack(each) for each in zip(*each_alone, strict=True)]
    assert_matches(results, expected)
    (loss_of(results) + loss_of(expected)).backward()
    for key, weight in weights.items():
        assert_matches(weight.grad, torch.stack([model.get_parameter(key).grad for model in models]))


@pytest.mark.parametrize("name", ALL_LAYERS)
def test_per_sample_gradients_of_layers(name, launches):
    layer, x = ALL_LAYERS[name](4, 6, bidirectional=True), torch.randn(3, 5, 4)
    per_sample = func.vmap(func.grad(lambda own, x: loss_of(func.functional_call(layer, own, x))), (None, 0))
    for _ in range(2):
        launches.clear()
        actual = per_sample(dict(layer.named_parameters()), x)
    assert launches == [("forward", 3)] * 2 + [("backward", 3)] * 2
    with cw.backend("reference"):
        expected = one_by_one(
            lambda x: torch.autograd.grad(loss_of(layer.double()(x)), layer.parameters()), [0], x
        )
    assert_matches(actual, expected)


def test_wrong_gradients_from_a_shared_launch_are_not_used(monkeypatch):
    def doubled(*given, right=members._operand_gradients):
        return [2 * each for each in right(*given)]

    monkeypatch.setattr(members, "_operand_gradients", doubled)
    monkeypatch.setattr(members, "verdicts", Memo())
    test_gradients_of_each_member((None, None, 0), (0, 1, 2))


def test_per_sample_gradients_of_a_crf():
    crf, scores, tags = cw.CRF(4), torch.randn(2, 5, 1, 4), torch.randint(4, (2, 5, 1))
    transitions = torch.randn(5, 5)

    def loss(transitions, *own):
        return func.functional_call(crf, {"transitions": transitions}, own).sum()

    def slope(transitions, *own):
        return torch.autograd.grad(loss(transitions.requires_grad_(), *own), transitions)

    actual = func.vmap(func.grad(loss), (None, 0, 0))(transitions, scores, tags)
    with cw.backend("reference"):
        assert_matches(actual, one_by_one(slope, (None, 0, 0), transitions, scores, tags))


def test_a_packed_batch():
    layer, x = cw.GRU(4, 6), pack_padded_sequence(torch.randn(5, 3, 4), [5, 3, 2])
    rows = torch.stack([x.data, -x.data])
    actual = func.vmap(lambda data: leaves(layer(x._replace(data=data))))(rows)
    with cw.backend("reference"):
        assert_matches(actual, one_by_one(lambda data: layer.double()(x._replace(data=data)), [0], rows))


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_an_ensemble_of_each_kind_of_loop(name):
    models = [LOOPS[name](), LOOPS[name]()]
    given, (weights, buffers) = models[0].inputs(4, 3), func.stack_module_state(models)

    def run(weights, buffers, *given):
        return sorted_leaves(func.functional_call(models[0], (weights, buffers), (cw.scan, *given)))

    mapped = [torch.stack([each, each]) if isinstance(each, torch.Tensor) else each for each in given]
    results = func.vmap(run, (0, 0, *[0 if isinstance(t, torch.Tensor) else None for t in given]))(
        weights, buffers, *mapped
    )
    for member, model in enumerate(models):
        expected, generator = (
            solve(model, given, python_scan, torch.float64),
            torch.Generator().manual_seed(0),
        )
        own = [each[member] for each in results]
        assert_matches(
            [each.double() for each in own], [expected[f"result {index}"] for index in range(len(own))]
        )
        if any(each.requires_grad for each in own):
            loss = sum(
                (t * torch.randn(t.shape, generator=generator)).sum() for t in own if t.is_floating_point()
            )
            found = torch.autograd.grad(
                loss, list(weights.values()), retain_graph=True, materialize_grads=True
            )
            assert_matches(
                [each[member] for each in found], [expected[f"gradient of {key}"] for key in weights]
            )


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LOOPS if name not in WITHOUT_WEIGHTS])
def test_per_sample_gradients_of_each_kind_of_loop(name):
    model = LOOPS[name]()
    samples = [model.inputs(4, 2) for _ in range(2)]
    given = [
        torch.stack(each) if isinstance(each[0], torch.Tensor) else each[0]
        for each in zip(*samples, strict=True)
    ]
    dims = [0 if isinstance(each, torch.Tensor) else None for each in given]

    def loss(weights, scan, *given):
        results = sorted_leaves(func.functional_call(model, weights, (scan, *given)))
        return loss_of([each for each in results if each.is_floating_point()])

    weights = dict(model.named_parameters())
    actual = func.vmap(func.grad(loss), (None, None, *dims))(weights, cw.scan, *given)
    weights = dict(model.double().named_parameters())
    for index, sample in enumerate(samples):
        sample = [t.double() if isinstance(t, torch.Tensor) and t.is_floating_point() else t for t in sample]
        expected = torch.autograd.grad(
            loss(weights, python_scan, *sample), weights.values(), materialize_grads=True
        )
        assert_matches([each[index] for each in actual.values()], expected)


class Threshold(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, level):
        ctx.save_for_backward(x, level)
        return (x > level).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        x, level = ctx.saved_tensors
        slope = gradient / (1 + (x - level).square())
        return slope, -slope.sum(0) if ctx.needs_input_grad[1] else None


def test_custom_functions_keep_their_derivatives():
    def spiking(scan, w, u, x):
        return scan(
            lambda x, h: x + h @ w - Threshold.apply(h, u) + Spike.apply(x * h, 5.0), x, torch.ones_like(x[0])
        )

    given, ours, theirs = (
        arguments([2]),
        functools.partial(spiking, cw.scan),
        functools.partial(spiking, loop),
    )
    expected = functools.partial(one_by_one, theirs, [0] * 3)
    assert_matches(gradients(func.vmap(ours), *given), gradients(expected, *given))

    def twice(*own):
        def slopes(*own):
            first = torch.autograd.grad(loss_of(theirs(*own)), own, create_graph=True)
            return first[0], first[2]

        return gradients(slopes, *own)[0]

    assert_matches(func.vmap(second_derivative(ours))(*given)[0], one_by_one(twice, [0] * 3, *given))


def test_dropout_follows_the_randomness_of_vmap():
    def dropped(x):
        return cw.scan(lambda x, h: nn.functional.dropout(x, 0.25), x, torch.zeros(8, 32))[0]

    x = torch.ones(2, 10, 8, 32)
    same, different = (func.vmap(dropped, randomness=mode)(x) for mode in ("same", "different"))
    assert torch.equal(*same) and (different[0] != different[1]).float().mean() == pytest.approx(
        0.375, abs=0.03
    )
    slopes, y = func.vmap(
        func.grad(lambda x: ((y := dropped(x)).sum(), y), has_aux=True), randomness="different"
    )(x)
    assert torch.equal(slopes, y)
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(dropped)(x)


def test_an_index_out_of_range_in_any_member_raises():
    embedding, tokens = nn.Embedding(5, 4), torch.zeros(2, 6, 3, dtype=torch.int64)
    run = func.vmap(
        lambda tokens: cw.scan(lambda token, h: h + embedding(token), tokens, torch.zeros(3, 4))[1]
    )
    assert_matches(run(tokens), 6 * embedding.weight[0].expand(2, 3, 4))
    tokens[1, 4, 2] = 5
    with pytest.raises(IndexError):
        run(tokens)


def test_a_value_read_in_python_is_never_taken_from_the_first_member():
    def scaled(gain):
        return cw.scan(lambda x, h: h + x * gain.item(), torch.ones(3, 2, 4), torch.zeros(2, 4))[1].sum()

    for gain in 1.0, 2.0:
        assert func.grad_and_value(scaled)(torch.tensor(gain))[1] == 24 * gain
    with pytest.raises(RuntimeError, match="item"):
        func.vmap(scaled)(torch.tensor([1.0, 2.0]))


def test_a_vmap_without_members(recwarn):
    assert func.vmap(ours)(*arguments([0]))[0].shape == (0, 5, 3, 4)


@pytest.mark.slow
def test_transforms_under_torch_compile(recwarn):
    torch.compiler.reset()
    layer, x = cw.GRU(4, 6), torch.randn(2, 3, 2, 4)
    slopes = func.vmap(func.grad(lambda x: layer(x)[0].square().sum()))
    assert_matches(torch.compile(slopes, backend="aot_eager")(x), slopes(x))


def test_a_custom_function_that_saves_a_weight_is_differentiated_twice():
    w, u, x = (each[0].requires_grad_() for each in arguments([2]))

    def curvature(scan):
        results = scan(lambda x, h: x + h @ w - Threshold.apply(h, u), x, torch.ones_like(x[0]))
        (slope,) = torch.autograd.grad(loss_of(results), w, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), u)[0]

    torch.testing.assert_close(curvature(cw.scan), curvature(loop), rtol=1e-4, atol=1e-4)
