"""The estimate of memory, the choice of sharding, and frozen weights in half precision."""

from dataclasses import replace

import pytest
import torch
from command_line import call
from small_runs import configure, losses, small, train, trainer_for

from mtgraph.errors import UserError
from mtgraph.model.layers import Projection
from mtgraph.model.stored import load_model, save_model
from mtgraph.model.tensor_files import read_tensors
from mtgraph.training.casting import CastProjection
from mtgraph.training.footprint import Hardware
from mtgraph.training.setup import check_parts, dry_run

CLUSTER = Hardware("cpu", False, 2**40, 8, 2)
LLAMA = [
    *("model.encoder_layers=0", "model.gated=true", "model.activation=silu", "model.kv_heads=1"),
    *("model.norm_type=rms", "model.relative=rotary", "graph=dense", "model.dropout=0"),
]
can_shard = pytest.mark.skipif(torch.__version__ < "2.13", reason="sharding needs torch 2.13")


def kept_for_backward(work):
    """Its result, and the bytes of each storage that autograd kept, by its address."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return work(), kept


@pytest.mark.parametrize("shape", [["model.encoder_layers=12"], LLAMA])
def test_the_estimate_is_near_what_a_step_holds(tmp_path, cache, shape):
    groups = "model.dim=64", "model.ff_dim=256", "model.decoder_layers=12", *shape
    settings = {"batch_tokens": 192, "micro_batch_tokens": 192, "ema": True}
    trainer = trainer_for(tmp_path, cache, *groups, **settings)
    estimate = dry_run(configure(tmp_path, cache, *groups, **settings), CLUSTER).footprint(1)
    shard, state = next(trainer.loader.shards(0, 0)), trainer.state
    _, kept = kept_for_backward(lambda: trainer.step(shard, 0.1))
    weights = {weight.data_ptr() for weight in state.trained.values()}
    activations = sum(size for address, size in kept.items() if address not in weights)
    assert estimate.activations == pytest.approx(activations, rel=0.2)
    moments = [t for w in state.network.parameters() for t in state.optimizer.state[w].values()]
    parts = state.trained.values(), [trainer.gradients.flat], [*moments, *state.average.values()]
    assert list(estimate[:3]) == [sum(tensor.nbytes for tensor in part) for part in parts]


@can_shard
def test_auto_shards_no_further_than_it_must(tmp_path, cache):
    config = configure(tmp_path, cache, "model.dim=64", "model.decoder_layers=30")
    estimator = dry_run(config, CLUSTER)
    assert all(weight.is_meta for weight in estimator.network.parameters())

    def choice(capacity):
        return replace(estimator, hardware=CLUSTER._replace(capacity=capacity)).choose()

    whole, in_node = (sum(estimator.footprint(size)) for size in (1, 2))
    assert list(map(choice, [whole, whole - 1, in_node, in_node - 1, 1])) == [1, 2, 2, 8, 8]
    config.trainer.shard_size = 4
    assert [choice(whole), choice(in_node)] == [1, 4]
    config.trainer.shard_size = 3
    with pytest.raises(UserError, match="must divide the 8 processes"):
        choice(1)
    config.optimizer.name = "muon"
    assert choice(1) == 1


@pytest.mark.parametrize("optimizer", ["optimizer=muon", "++optimizer._target_=torch.optim.SGD"])
def test_an_optimizer_that_cannot_be_sharded_is_refused(tmp_path, cache, optimizer):
    with pytest.raises(UserError, match=r"whole matrices.*Use optimizer=noam or optimizer=lamb"):
        check_parts(configure(tmp_path, cache, optimizer, sharding="fsdp"))


@can_shard
def test_doctor_plans_for_gpus_that_are_not_here(cache, capfd):
    shape = "model.dim=4096", "model.ff_dim=16384", "model.decoder_layers=24", "model.heads=32"
    keys = small(cache, [*shape, "cluster=slurm", "cluster.gpus_per_node=8"])
    assert "Sharded over 8, each process needs" in call(capfd, "doctor", *keys).out
    refused = call(capfd, "doctor", *keys, "--gpu-memory", "16", expect=1)
    assert "fsdp over 8" in refused.out
    assert "14.4 GiB. That does not fit. Try sharding over more processes." in refused.err


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_cast_projection_equals_a_plain_one_and_keeps_no_copy(autocasts):
    torch.manual_seed(0)
    layer, found = Projection(64, 48, bias=True), []
    inputs, outer = torch.randn(2, 3, 64, requires_grad=True), torch.randn(2, 3, 48)
    for kind in Projection, CastProjection:
        layer.__class__ = kind
        with torch.autocast("cpu", enabled=autocasts):
            output, kept = kept_for_backward(lambda: layer(inputs))
        found.append([output, *torch.autograd.grad(output, [inputs, *layer.parameters()], outer)])
    torch.testing.assert_close(*found, **{"rtol": 0.02, "atol": 0.02} if autocasts else {})
    assert kept.pop(layer.weight.data_ptr()) and sum(kept.values()) <= inputs.nbytes


def test_lora_keeps_frozen_matrices_in_bf16_and_trains_as_in_fp32(tmp_path, cache):
    model = trainer_for(tmp_path, cache).eval_model
    half = {name: weight.bfloat16() for name, weight in model.network.state_dict().items()}
    lora = {"finetune__lora_rank": 2, "optimizer__peak_rate": 0.1, "average_last": 1}
    for name, weights in {"half": half, "full": {k: w.float() for k, w in half.items()}}.items():
        (tmp_path / name).mkdir()
        save_model(tmp_path / name, model, weights)
        for steps in 2, 3:
            settings = lora | {"init_from": str(tmp_path / name), "max_steps": steps}
            train(tmp_path / f"{name}_run", cache, **settings)
    runs = tmp_path / "half_run", tmp_path / "full_run"
    assert losses(runs[0]) == pytest.approx(losses(runs[1]), rel=1e-5)
    torch.testing.assert_close(*(load_model(run).network.state_dict() for run in runs))
    resumed = trainer_for(runs[0], cache, **lora, init_from=str(tmp_path / "half"))
    for frozen in resumed.state.frozen, read_tensors(runs[0] / "frozen.safetensors"):
        assert frozen["decoder_layers.0.feed_forward.expand.weight"].dtype == torch.bfloat16
