"""graph=routed: its kernels, its choice, and models on it."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from attention import cases
from small_models import LIKE_GEMMA, LIKE_LLAMA, LIKE_T5, PROMPTED, network, shaken, windows

from mtgraph.attention import attend, backends_used, routing
from mtgraph.data.windows import NO_LIMIT
from mtgraph.decoding.decoder import Decoder
from mtgraph.decoding.engine import Engine
from mtgraph.decoding.planner import Planner
from mtgraph.errors import UserError
from mtgraph.graphs.limits import MAX_TOKENS
from mtgraph.graphs.routes import NEAR, POSITION, SPAN, Routes, Routing
from mtgraph.graphs.topology import BUILT_IN, Topology
from mtgraph.kernels.cpu.routed import best
from mtgraph.model.positions import Rotate
from mtgraph.model.prompts import prompt_of
from mtgraph.tokenizers.protocol import Framing

_PAGE = (Path(__file__).parents[2] / "docs" / "own-router.md").read_text("utf-8")
exec(re.search(r"```python\n(.*?)```", _PAGE, re.DOTALL)[1])  # Defines `with_next`.

SIZE = 16
RATES = np.geomspace(1, 0.01, SIZE // 2)
TEXTS = [[40, 9, 70, 3, 31], [5], [100, 17]]
ROUTED = {"_target_": BUILT_IN["routed"], "near": 3, "budget": 32, "max_distance": 5}
GEMMA = LIKE_GEMMA | {"max_positions": 128, "decoder_layers": 2, "layer_windows": [20, 0]}
MODELS = {
    "ours": ({}, Framing()),
    "t5": (LIKE_T5 | {"head_dim": 16, "running_text": True}, Framing(source_prefix=(5, 6))),
    "llama": (LIKE_LLAMA | {"encoder_layers": 0, "layer_windows": []}, PROMPTED),
    "gemma": (GEMMA, PROMPTED),
}
each_model = pytest.mark.parametrize(("settings", "framing"), MODELS.values(), ids=MODELS)


def tensors(rows, heads=4, key_heads=2, size=SIZE):
    random = torch.Generator().manual_seed(0)
    shapes = [(rows, n, size) for n in (heads, key_heads, key_heads)] + [(11, size), (11, heads)]
    return [torch.randn(shape, generator=random).requires_grad_() for shape in shapes]


def results(backend, routes, inputs, terms, dropout=0.0):
    q, k, v, relative, bias = inputs
    given = {"relative": relative, "bias": bias, "cap": 2.0}
    given = {name: given[name] for name in terms}
    with backends_used() as names:
        out = attend(q, k, v, routes, dropout=dropout, backend=backend, **given)
    assert names == {backend}
    leaves = [q, k, v, *(given[name] for name in terms if name != "cap")]
    return [out.detach(), *torch.autograd.grad(out, leaves, out.detach().cos())]


def examples():
    return windows([(25, 27), (9, 4), (22, 33), (30, 12)], [(1, 1)], [(3, 75), (4, 2), (20, 9)])


@pytest.mark.parametrize("reach", [0, 21])
@pytest.mark.parametrize(
    ("causal", "moves", "terms"),
    [(True, True, []), (True, True, ["cap"]), (False, False, ["relative", "bias"])],
)
def test_the_kernel_equals_message_passing_on_the_chosen_edges(causal, moves, terms, reach):
    settings = Routing(3, 2, 5).moving(RATES, 128) if moves else Routing(3, 2, 5)
    routes = Routes.of_windows(settings, TEXTS, causal)
    routes, inputs = routes.within(reach) if reach else routes, tensors(275)
    expected = results(cases.REFERENCE, routes, inputs, terms)
    torch.testing.assert_close(results("numba", routes, inputs, terms), expected, atol=1e-4, rtol=0)


def test_the_kernel_takes_long_texts_and_odd_heads():
    routes, inputs = Routes.of_windows(Routing(3, 2, 5), [[30] * 40], True), tensors(1200, 2, 2, 20)
    ours, expected = (results(name, routes, inputs, ["bias"]) for name in ("numba", "torch"))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_dropout_drops_its_share_and_backward_drops_the_same():
    routes, (q, k, v, *_) = Routes.of_windows(Routing(3, 20, 5), TEXTS, True), tensors(275)
    change = torch.randn_like(q)

    def loss(step, values=v):
        torch.manual_seed(1)
        return attend(q + step * change, k, values, routes, dropout=0.3)

    kept = loss(0, torch.ones_like(v)).detach()
    assert abs(kept.mean() - 1) < 0.03 and kept.std() > 0.1
    dq, dv = torch.autograd.grad(loss(0).square().sum(), (q, v))
    assert (dv * v).sum().item() == pytest.approx(2 * loss(0).square().sum().item(), rel=1e-4)
    slope = (loss(1e-2).double().square().sum() - loss(-1e-2).double().square().sum()) / 2e-2
    assert (dq * change).sum().item() == pytest.approx(slope.item(), rel=0.02)


def test_a_query_finds_its_one_key_far_past_the_trained_length():
    """And it reads that key as if it lay two chunks of 32 back."""
    routes = Routes.of_windows(Routing(3, 1, 5).moving(RATES, 256), [[10] * 300], True)

    def turned(x, positions):
        angles = torch.as_tensor(positions)[:, None] * torch.from_numpy(RATES)
        return Rotate()(x, torch.stack([angles.cos(), angles.sin()], 1))

    q, k, v = (x.detach() for x in tensors(3000, 1, 1)[:3])
    needle, near = 5 * 32 + 7, (2999 // 32 - 2) * 32 + 7
    k[needle] = 6 * turned(q[-1:], [2999 - near])[0]
    out = attend(turned(q, range(3000)), turned(k, range(3000)), v, routes)
    torch.testing.assert_close(out[-1], v[needle], atol=1e-3, rtol=0)


def test_past_the_trained_length_a_sixteenth_of_it_is_near():
    table = Routes.of_windows(Routing(32, 1, 5).moving(RATES, 2048), [[1] * 3000], True).table
    reach = table[:, POSITION] - SPAN * table[:, NEAR]
    assert (reach[2032], reach[2048], reach[2992]) == (32, 128, 128)


def test_the_fast_choice_is_top_k_and_gives_ties_to_the_later_span():
    random = torch.Generator().manual_seed(0)
    scores = torch.randn(2, 40, 70, generator=random)
    scores[1] = scores[1].round() + 0.0
    allowed = torch.rand(40, 70, generator=random) < torch.linspace(0, 1, 40)[:, None]
    order = scores.masked_fill(~allowed, -torch.inf).argsort(stable=True)[..., -9:]
    expected = order.where(allowed.expand(2, -1, -1).gather(2, order), -1)
    assert torch.equal(best(scores, allowed, 9).sort().values, expected.sort().values)


@each_model
def test_with_a_budget_as_large_as_the_text_it_is_dense(settings, framing, monkeypatch):
    dense = shaken(network("dense", **settings))
    routed = network(ROUTED | {"budget": 256}, **settings)
    routed.load_state_dict(dense.state_dict())
    monkeypatch.setattr(Routing, "reads_all", lambda *_: False)  # Or dense's own code would run.
    batch = routed.batch(examples(), framing)
    assert isinstance(batch.target.graph.edges, Routes)
    torch.testing.assert_close(routed(batch), dense(dense.batch(examples(), framing)))


@each_model
@torch.no_grad()
def test_no_batch_no_later_token_and_no_decoding_changes_a_score(settings, framing):
    model, texts = shaken(network(ROUTED, **settings)), examples()
    full = model.logits(model.label_states(model.batch(texts, framing)))
    full = iter(full.split([len(ids) + 1 for window in texts for ids in window.target]))
    full = [[next(full) for _ in window.target] for window in texts]
    alone = model.logits(model.label_states(model.batch(texts[2:], framing)))
    torch.testing.assert_close(alone, torch.cat(full[2]), atol=1e-4, rtol=0)
    dense = network("dense", **settings)
    dense.load_state_dict(model.state_dict())
    everything = dense.logits(dense.label_states(dense.batch(texts[2:], framing)))
    assert (everything - alone).abs().max() > 1e-2

    decoder = Decoder(model, [window.source for window in texts], 2, framing)
    for turn, active in enumerate([[0, 1, 2], [0, 2], [0, 2], [0]]):
        targets = [texts[window].target[turn].tolist() for window in active]
        steps, rows = min(map(len, targets)) + 1, torch.arange(len(active))
        firsts = decoder.begin(active, [steps] * len(active))
        decoder.admit(rows.numpy())
        for step in range(steps):  # Each hypothesis has a rival, which is dropped again.
            decoder.select(rows.repeat_interleave(2), np.arange(len(active)).repeat(2))
            given = [[first, *ids][step] for first, ids in zip(firsts, targets, strict=True)]
            logits = decoder.step(torch.tensor([n for token in given for n in (4, token)]))
            rows = 2 * torch.arange(len(active)) + 1
            expected = torch.stack([full[window][turn][step] for window in active])
            torch.testing.assert_close(logits[rows], expected, atol=1e-4, rtol=1e-4)
        decoder.commit(active, targets)


def test_a_document_past_the_trained_length_is_one_window_unless_the_budget_is_that_long():
    def score(graph):
        model = network(graph, **GEMMA | {"layer_windows": []})
        return model, Engine([model], PROMPTED, vocabulary=None).score(examples()[:1], 1000)

    model, scores = score(ROUTED)
    whole = model(model.batch(examples()[:1], PROMPTED)).sum().item()
    assert sum(scores) == pytest.approx(whole, abs=1e-3)
    assert score(ROUTED | {"budget": 512})[1] == pytest.approx(score("dense")[1], abs=1e-4)


def test_a_book_over_the_limit_is_cut_into_windows_before_any_is_translated():
    model, book = network(ROUTED, **GEMMA), [range(20)] * 30_000
    cut = Planner([model], PROMPTED, NO_LIMIT).windows([book], [30] * len(book))
    size = 50 + len(prompt_of([], False, PROMPTED))
    assert [(first, start) for first, start, _ in cut] == [(0, 0), (cut[0][2],) * 2]
    assert MAX_TOKENS - 2 * size < cut[0][2] * size <= MAX_TOKENS and cut[1][2] == len(book)


def router(function, monkeypatch):
    monkeypatch.setattr(np, "own_router", function, raising=False)
    return Topology(ROUTED | {"router": {"_target_": "numpy.own_router"}}).routing.router


def test_the_manuals_router_reads_pairs_of_spans(monkeypatch):
    own = router(with_next, monkeypatch)  # noqa: F821
    routing.check_router(own, SIZE, 4)
    routes = Routes.of_windows(Routing(0, 2, 5, own), [[SPAN] * 12], True)
    q, k, *_ = tensors(12 * SPAN)
    ours = routing.choose(q, k, replace(routes, routing=Routing(0, 1, 5)))[:, -SPAN:, 2]
    picks = routing.choose(q, k, routes)[:, -SPAN:, 2:]
    assert torch.equal(picks, torch.stack([ours, (ours + 1).where(ours < 10, -1)], 2))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda queries, keys, allowed, count: queries @ keys.mT, "integer tensor of the shape"),
        (lambda queries, keys, allowed, count: 1 / 0, "line .* raised ZeroDivisionError"),
        (
            lambda queries, keys, allowed, count: (queries @ keys.mT).topk(count).indices,
            "would see its future",
        ),
    ],
)
def test_a_wrong_router_is_refused(function, message, monkeypatch):
    with pytest.raises(UserError, match=message):
        routing.check_router(router(function, monkeypatch), SIZE, 4)
