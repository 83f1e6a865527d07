import numpy as np
import pytest

from mtgraph.data.sampler import BatchPlan, evaluation_batches
from mtgraph.data.store import SplitWriter
from mtgraph.data.windows import window_spans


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
    return sorted(i for spans in batches for first, stop in spans for i in range(first, stop))


@pytest.mark.parametrize("context", [0, 1, 32, 64, 8192])
def test_windows_equal_a_plain_greedy_loop(split, context):
    expected, used, starts = [], 0, set(split.document_starts.tolist())
    for index, length in enumerate(split.source.lengths + 1):
        if index in starts or used + length > context:
            expected.append([index, index])
            used = 0
        expected[-1][1] += 1
        used += length
    assert window_spans(split.source.lengths, split.document_starts, context).tolist() == expected


def test_no_sentences_give_no_windows():
    assert window_spans(np.array([]), np.array([]), 64).shape == (0, 2)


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
