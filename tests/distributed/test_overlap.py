"""Gradients leave while the backward pass still has work to do."""

import pytest
from distributed import rank_checks
from small_runs import trainer_for

from mtgraph.distributed.supervisor import supervise


@pytest.mark.slow
def test_most_of_bases_gradient_leaves_before_the_backward_pass_ends():
    for sent in supervise(rank_checks.shares_of_base_sent, 2):
        assert sent["before the last gradient"] >= 0.8
        assert sent["before the encoder"] >= 1 / 3  # The decoder has half, sent in whole buckets.


@pytest.mark.parametrize("tie", ["all", "none"])
def test_weights_are_listed_as_their_gradients_arrive(tmp_path, cache, tie):
    """But for the order within a sublayer, which is far smaller than a bucket."""
    settings = {"tie": tie, "encoder_layers": 2, "decoder_layers": 2, "relative": "buckets"}
    trainer = trainer_for(tmp_path, cache, *(f"model.{k}={v}" for k, v in settings.items()))
    network, arrivals = trainer.state.network, []
    for weight in network.parameters():
        weight.register_post_accumulate_grad_hook(arrivals.append)
    network(next(trainer.loader.shards(0, 0)).micro_batches[0].batch).sum().backward()
    names = {weight: name for name, weight in network.named_parameters()}

    def parts(weights):
        large = [names[w] for w in weights if w.numel() >= network.config.dim**2]
        return [name.split(".")[:3] for name in large]

    listed = network.weights_in_backward_order()
    assert len(listed) == len(arrivals) and set(listed) == set(arrivals)
    assert parts(listed) == parts(arrivals)
