import numpy as np
import pytest

from mtgraph.data import sampler
from mtgraph.data.sampler import BatchPlan, evaluation_batches
from mtgraph.data.store import SplitWriter
from mtgraph.data.windows import blank_separated, window_ranges


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    rng = np.random.default_rng(0)
    writer = SplitWriter(tmp_path_factory.mktemp("plan") / "train")
    documents = np.cumsum(rng.random(3000) < 0.1)
    for part in np.split(np.arange(3000), [7, 1500]):
        source, target = ([[int(i)] * rng.integers(0, 30) for i in part] for _ in range(2))
        writer.add(source, target, documents[part])
    split = writer.finish()
    assert split.document_starts.tolist() == np.unique(documents, return_index=True)[1].tolist()
    return split


def tokens(split, spans):
    return sum(len(ids) + 1 for window in split.windows(spans) for ids in window.target)


def sentences(batches):
    return sorted(i for spans in batches for _, start, stop in spans for i in range(start, stop))


@pytest.mark.parametrize("context", [0, 1, 32, 64, 8192])
def test_windows_equal_a_plain_greedy_loop(split, context):
    expected, used, starts = [], 0, set(split.document_starts.tolist())
    for index, length in enumerate(split.source.lengths + 1):
        if index in starts or used + length > context:
            expected.append([index, index, index])
            used = 0
        expected[-1][2] += 1
        used += length
    assert window_ranges(split.source.lengths, split.document_starts, context).tolist() == expected


@pytest.mark.parametrize(("context", "overlap"), [(1, 0.1), (64, 0.25), (200, 0.5), (100, 1)])
def test_overlap_gives_context_to_all_but_the_first_sentence_of_a_document(split, context, overlap):
    lengths, starts = split.source.lengths + 1, set(split.document_starts.tolist())
    spans = window_ranges(split.source.lengths, split.document_starts, context, overlap)
    assert sentences([spans]) == list(range(len(split)))
    for first, start, stop in spans.tolist():
        assert (first == start) == (start in starts)
        assert not starts & set(range(first + 1, stop))
        assert lengths[first:stop].sum() <= context or start - first <= 1 == stop - start
        room = min(overlap * context, context - lengths[start])
        assert lengths[first:start].sum() <= room or start - first <= 1
        assert first in starts or lengths[first - 1 : start].sum() > room


def test_each_epoch_draws_its_own_windows_and_single_sentences(split):
    def spans(epoch, share):
        steps = BatchPlan(split, 256, 2048, 512, 1, 0.25, 32, share).epoch(epoch)
        rows = np.concatenate([m for step in steps for m in step.micro_batches])
        new = sum(split.target.lengths[start:stop].sum() + stop - start for _, start, stop in rows)
        assert sum(step.target_tokens for step in steps) == new
        return sorted(rows.tolist())

    assert sentences([spans(0, 0)]) == sentences([spans(1, 0)]) == list(range(len(split)))
    assert spans(0, 0) == spans(0, 0) != spans(1, 0)
    sizes = [(split.source.lengths[first:stop] + 1).sum() for first, _, stop in spans(0, 0)]
    assert np.median(sizes) < 64 < 128 < max(sizes) <= 256
    assert len(spans(0, 0.2)) - len(spans(0, 0)) == pytest.approx(0.2 * len(split), rel=0.15)


def test_no_sentences_give_no_windows():
    assert window_ranges(np.array([]), np.array([]), 64).shape == (0, 3)


@pytest.mark.parametrize(
    ("context", "batch", "micro"), [(0, 2048, 300), (64, 1000, 100), (8192, 600, 200), (0, 9, 99)]
)
def test_an_epoch_holds_each_sentence_once_within_the_budgets(split, context, batch, micro):
    steps = list(BatchPlan(split, context, batch, micro, seed=1).epoch(0))
    assert sentences(m for step in steps for m in step.micro_batches) == list(range(len(split)))
    for step in steps:
        sizes = [tokens(split, spans) for spans in step.micro_batches]
        assert sum(sizes) == step.target_tokens
        assert sum(sizes) <= batch or sum(map(len, step.micro_batches)) == 1
        for size, spans in zip(sizes, step.micro_batches, strict=True):
            assert size > 0
            assert size <= micro or len(spans) == 1


@pytest.mark.parametrize("parts", [2, 4])
def test_full_steps_split_evenly_without_a_stub(split, parts):
    steps = BatchPlan(split, 0, 2048, 2048 // parts, seed=1).epoch(0)
    assert steps[-1].target_tokens > 1000
    for step in steps[:-2]:
        sizes = [tokens(split, spans) for spans in step.micro_batches]
        assert len(sizes) == parts
        assert max(sizes) - min(sizes) < 8


def test_steps_depend_on_seed_and_epoch_but_not_on_micro_batches(split):
    def steps(seed, epoch, micro):
        plan = BatchPlan(split, 64, 2048, micro, seed)
        return [sentences(step.micro_batches) for step in plan.epoch(epoch)]

    assert steps(1, 3, 2048) == steps(1, 3, 256)
    assert steps(1, 4, 2048) != steps(1, 3, 2048) != steps(2, 3, 2048)


def test_evaluation_batches_hold_each_sentence_once(split):
    batches = evaluation_batches(split, 64, 500)
    assert sentences(batches) == list(range(len(split)))
    assert max(tokens(split, spans) for spans in batches) <= 500


def test_a_document_of_plain_text_ends_with_its_blank_line():
    assert list(blank_separated(["a", "b", " ", "", "c"])) == [["a", "b", " "], [""], ["c"]]


def plain_micro_batches(sizes, budget):
    """Try every number of parts in turn, sorting again after each swap."""

    def even_parts(rest, count):
        parts = []
        while count > 1 and len(rest) > 1:
            loads = np.cumsum(sizes[rest])
            share = -(-loads[-1] // count)
            taken = max(1, int(loads.searchsorted(share, side="right")))
            part, rest, gap = rest[:taken].copy(), rest[taken:].copy(), share - loads[taken - 1]
            while gap > 0:
                longer = sizes[rest].searchsorted(sizes[part] + gap, side="right") - 1
                gains = np.where(longer >= 0, sizes[rest[longer]] - sizes[part], 0)
                best = len(part) - 1 - int(gains[::-1].argmax())
                if gains[best] <= 0:
                    break
                part[best], rest[longer[best]] = rest[longer[best]], part[best]
                rest, gap = rest[np.argsort(sizes[rest], kind="stable")], gap - gains[best]
            parts.append(part)
            count -= 1
        return [*parts, rest]

    order = np.argsort(sizes, kind="stable")
    fitting = order[sizes[order] <= budget]
    for count in range(max(1, -(-int(sizes[fitting].sum()) // budget)), len(fitting)):
        parts = even_parts(fitting, count)
        if all(sizes[part].sum() <= budget for part in parts):
            return [part.tolist() for part in parts] + [[i] for i in order[len(fitting) :]]
    return [[index] for index in order]


def document_windows(rng, count):
    """Target sizes at dataset.context=512: full windows, and the ends of documents."""
    full = rng.normal(520, 50, count).astype(int)
    return np.where(rng.random(count) < 0.15, rng.integers(10, 520, count), full)


def test_micro_batches_equal_those_of_a_plain_search():
    rng = np.random.default_rng(0)
    cases = [(rng.integers(1, rng.integers(2, 90), rng.integers(1, 40)), 64) for _ in range(150)]
    cases += [(document_windows(rng, count), 1024) for count in (60, 260)]
    for sizes, budget in cases:
        found = [part.tolist() for part in sampler._micro_batches(sizes, budget)]
        assert found == plain_micro_batches(sizes, budget)


def test_a_huge_step_takes_a_bounded_number_of_tries(monkeypatch):
    tries, even_parts = [], sampler._even_parts
    monkeypatch.setattr(sampler, "_even_parts", lambda *a: tries.append(a[1]) or even_parts(*a))
    sizes = document_windows(np.random.default_rng(0), 2200)
    assert len(sampler._micro_batches(sizes, 1024)) > sizes.sum() / 1024 + 400
    assert len(tries) < 130
