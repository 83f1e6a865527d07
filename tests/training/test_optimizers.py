import copy

import pytest
import torch

from mtgraph.config.model import ModelConfig
from mtgraph.config.run import RunConfig
from mtgraph.config.training import OptimizerConfig, TrainerConfig
from mtgraph.errors import UserError
from mtgraph.graphs.topology import Topology
from mtgraph.model.transformer import Transformer
from mtgraph.training.optimizers import (
    build_optimizer,
    build_schedule,
    last_step,
    learning_rate,
    orthogonalise,
    take_step,
)

RATE, DECAY = 0.01, 0.1


def is_decayed(name):
    return "_layers." in name and name.endswith(".weight") and ".norm." not in name


def assert_follows(name, make_reference, **settings):
    """`make_reference(weights by name)` returns a function that updates them from `.grad`."""
    torch.manual_seed(0)
    config = ModelConfig(encoder_layers=1, decoder_layers=1, dim=8, ff_dim=24, heads=2)
    ours = Transformer(config, Topology({"_target_": "mtgraph.graphs.bpt"}), 20, 20)
    theirs = copy.deepcopy(dict(ours.named_parameters()))
    settings = {"name": name, "weight_decay": DECAY} | settings
    optimizer = build_optimizer(OptimizerConfig(**settings), ours)
    reference = make_reference(theirs)
    for _ in range(4):
        for key, weight in ours.named_parameters():
            weight.grad = torch.randn_like(weight)
            theirs[key].grad = weight.grad.clone()
        take_step(optimizer, RATE)
        with torch.no_grad():
            reference()
    torch.testing.assert_close(dict(ours.named_parameters()), theirs, atol=1e-6, rtol=1e-5)


def adam_directions(weights):
    means = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    squares = copy.deepcopy(means)
    for count in range(1, 100):
        for name, weight in weights.items():
            means[name] = 0.9 * means[name] + 0.1 * weight.grad
            squares[name] = 0.98 * squares[name] + 0.02 * weight.grad**2
        yield {
            name: means[name]
            / (1 - 0.9**count)
            / ((squares[name] / (1 - 0.98**count)) ** 0.5 + 1e-9)
            for name in weights
        }


def test_l2_is_the_weight_decay_of_torchs_adam():
    def reference(weights):
        return torch.optim.Adam(weights.values(), RATE, (0.9, 0.98), 1e-9, weight_decay=0.5).step

    assert_follows("noam", reference, weight_decay=0, l2=0.5)


def test_adam_equals_its_formula():
    def reference(weights):
        directions = adam_directions(weights)

        def step():
            for name, direction in next(directions).items():
                weights[name] -= RATE * (direction + DECAY * is_decayed(name) * weights[name])

        return step

    assert_follows("noam", reference)


def test_lamb_equals_its_formula():
    def reference(weights):
        directions = adam_directions(weights)

        def step():
            for name, direction in next(directions).items():
                update = direction + DECAY * is_decayed(name) * weights[name]
                trust = weights[name].norm() / update.norm() if weights[name].any() else 1
                weights[name] -= RATE * trust * update

        return step

    assert_follows("lamb", reference)


def test_muon_equals_a_plain_loop_over_the_separate_projections():
    def newton_schulz(matrix):
        x = matrix / matrix.norm()
        for _ in range(5):
            x = 3.4445 * x - 4.7750 * (x @ x.T) @ x + 2.0315 * (x @ x.T) @ (x @ x.T) @ x
        return 0.2 * max(matrix.shape) ** 0.5 * x

    def reference(weights):
        directions, momenta = adam_directions(weights), dict.fromkeys(weights, 0)

        def step():
            for name, direction in next(directions).items():
                if is_decayed(name):
                    momenta[name] = 0.95 * momenta[name] + weights[name].grad
                    nesterov = weights[name].grad + 0.95 * momenta[name]
                    blocks = nesterov.chunk(3 if "qkv" in name else 2 if "key_value" in name else 1)
                    direction = torch.cat([*map(newton_schulz, blocks)]) + DECAY * weights[name]
                weights[name] -= RATE * direction

        return step

    assert_follows("muon", reference)


def test_orthogonalising_evens_the_singular_values_and_leaves_zero_alone():
    matrices = torch.randn(2, 8, 24, generator=torch.manual_seed(0)) * torch.arange(1, 9)[:, None]
    values = torch.linalg.svdvals(orthogonalise(matrices))
    assert values.min() > 0.6 and values.max() < 1.25
    assert not orthogonalise(torch.zeros(1, 4, 4)).any()


@pytest.mark.parametrize("step", [1, 100, 3999, 4000, 4001, 100_000])
def test_noam_schedule_equals_its_formula(step):
    expected = 2 * 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
    assert learning_rate(OptimizerConfig(factor=2), 512, step, 10**5) == pytest.approx(expected)


def test_polynomial_schedule_warms_up_holds_and_decays_to_the_last_step():
    config = OptimizerConfig(peak_rate=1, warmup_steps=2, hold_steps=1, decay_power=2)
    rates = [learning_rate(config, 512, step, last=6) for step in range(1, 9)]
    assert rates == pytest.approx([0.5, 1, 1, 9 / 16, 4 / 16, 1 / 16, 0, 0])


def test_decay_ends_at_the_first_limit_and_needs_one():
    optimizer = OptimizerConfig(decay_power=1)
    assert last_step(RunConfig(optimizer=optimizer, trainer=TrainerConfig(max_epochs=3)), 21) == 21
    with pytest.raises(UserError, match="needs an end"):
        endless = RunConfig(optimizer=optimizer, trainer=TrainerConfig(max_steps=None))
        build_schedule(endless, last_step(endless, None))


def test_muon_takes_grouped_queries_keys_and_values_apart():
    torch.manual_seed(0)
    config = ModelConfig(encoder_layers=0, decoder_layers=1, dim=16, ff_dim=8, heads=4, kv_heads=1)
    network = Transformer(config, Topology({"_target_": "mtgraph.graphs.dense"}), 20, 20)
    for weight in network.parameters():
        weight.grad = torch.randn_like(weight)
    (qkv,) = (weight for name, weight in network.named_parameters() if "qkv" in name)
    updates = torch.cat([orthogonalise(part[None])[0] for part in qkv.grad.split([16, 4, 4])])
    expected = qkv.detach() - RATE * 0.2 * 16**0.5 * updates
    take_step(build_optimizer(OptimizerConfig("muon"), network), RATE)
    torch.testing.assert_close(qkv.detach(), expected)
