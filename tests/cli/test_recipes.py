from types import SimpleNamespace

import numpy as np
import pytest

from mtgraph.cli.hydra.compose import compose
from mtgraph.data.sampler import BatchPlan
from mtgraph.training.optimizers import learning_rate


@pytest.mark.parametrize(
    ("name", "vocabulary", "millions"),
    [
        # Table 3 of Vaswani et al. (2017), whose vocabulary has "about" 37,000 tokens.
        ("vaswani_base", (37_000, 37_000), 65),
        ("vaswani_big", (37_000, 37_000), 213),
        # What fairseq prints for transformer_iwslt_de_en.
        ("iwslt14", (8848, 6632), 39.47),
    ],
)
def test_a_recipe_has_its_papers_size(name, vocabulary, millions):
    model = compose([f"experiment={name}"]).model
    assert model.parameter_count(*vocabulary) / 1e6 == pytest.approx(millions, rel=0.04)


@pytest.mark.parametrize("step", [1, 4000, 90_000])
def test_a_recipe_has_its_sources_learning_rate(step):
    def rate(name):
        config = compose([f"experiment={name}"])
        return learning_rate(config.optimizer, config.model.dim, step, 10**6)

    # Equation 3 of Vaswani et al., which BPT doubles, and fairseq's inverse_sqrt with --lr 5e-4.
    noam = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
    assert (rate("vaswani_base"), rate("bpt_wmt14")) == pytest.approx((noam, 2 * noam))
    assert rate("iwslt14") == pytest.approx(5e-4 * min(step / 4000, (4000 / step) ** 0.5), 0.01)


@pytest.mark.parametrize("name", ["vaswani_base", "vaswani_big", "bpt_wmt14"])
def test_a_recipe_for_wmt_fills_eight_gpus_evenly(name):
    trainer = compose([f"experiment={name}"]).trainer
    lengths = np.random.default_rng(0).gamma(3, 10, 20_000).astype(int) + 1
    side = SimpleNamespace(lengths=lengths)
    split = SimpleNamespace(source=side, target=side, document_starts=np.zeros(1, int), parts=())
    plan = BatchPlan(split, 0, trainer.batch_tokens, trainer.micro_batch_tokens, seed=1)
    for step in plan.epoch(0)[:-2]:  # The last two share what is left.
        loads = [(lengths[windows[:, 1]] + 1).sum() for windows in step.micro_batches]
        assert len(loads) == 8 and min(loads) > 0.98 * max(loads)


@pytest.mark.parametrize(
    ("overrides", "spans"),
    [
        ([], "pooled"),
        (["graph=bpt_k2"], "pooled"),
        (["graph=bpt+repeats"], "pooled"),
        (["model.spans=learned"], "learned"),
        (["graph=window"], "learned"),
        (["graph=custom", "graph._target_=mine.bpt"], "learned"),
    ],
)
def test_only_our_own_spans_are_pooled_unasked(overrides, spans):
    assert compose(overrides).model.spans == spans
