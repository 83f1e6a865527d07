"""Adam, LAMB, Muon and a user's own optimizer, their learning rate, and their stored state."""

import inspect
import json
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mtgraph.config.run import RunConfig
from mtgraph.config.training import OptimizerConfig
from mtgraph.distributed.sharding import Sharding
from mtgraph.distributed.world import World
from mtgraph.errors import UserError
from mtgraph.model.transformer import Transformer
from mtgraph.targets import Target, reported
from mtgraph.training.stability import Clipping

MUON_MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
# An orthogonal update times this and the root of its longer side has Adam's usual size.
ADAM_UPDATE_SIZE = 0.2
Group = dict[str, Any]


class Adam(Optimizer):
    """Adam with decoupled weight decay, by torch's fused kernel, which also clips and skips.

    Whether a step is skipped is known only to the device, so its count of updates lies there too.
    """

    # Without their wrappers, which spend seconds of every start on importing torch's compiler.
    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)

    def __init__(self, groups: list[Group], config: OptimizerConfig, sharding: Sharding) -> None:
        super().__init__(groups, {})
        self.config, self.sharding = config, sharding
        self.state["updates"] = torch.zeros(())  # type: ignore[index]

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, skips: Tensor | None = None, divisor: Tensor | None = None
    ) -> None:
        """The arguments are a `Clipping`'s. LAMB, Muon and l2 need it applied, and no divisor."""
        state: dict[Any, Any] = self.state
        updates = state["updates"].to(self.param_groups[0]["params"][0].device)
        self.skips = torch.zeros_like(updates) if skips is None else skips
        self.count, self.divisor = updates + 1, divisor
        for group in self.param_groups:
            weights = group["params"]
            gradients = [weight.grad for weight in weights]
            if self.config.l2:
                is_taken = [1 - self.skips] * len(weights)
                torch._foreach_addcmul_(gradients, weights, is_taken, self.config.l2)
            self.update(group, weights, gradients)
        state["updates"] = self.count - self.skips

    def update(self, group: Group, weights: list[Tensor], gradients: list[Tensor]) -> None:
        torch._fused_adamw_(
            weights,
            gradients,
            self.moments("mean", weights),
            self.moments("square", weights),
            max_exp_avg_sqs=[],
            state_steps=[self.count] * len(weights),
            amsgrad=False,
            maximize=False,
            beta1=self.config.beta1,
            beta2=self.config.beta2,
            eps=self.config.epsilon,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            grad_scale=self.divisor,
            found_inf=self.skips,
        )

    def decay(self, tensors: list[Tensor], share: float) -> None:
        """Take this share away from each, unless the step is skipped."""
        torch._foreach_mul_(tensors, 1 - share * (1 - self.skips))

    def moments(self, kind: str, weights: list[Tensor]) -> list[Tensor]:
        for weight in weights:
            if kind not in self.state[weight]:
                self.state[weight][kind] = torch.zeros_like(weight)
        return [self.state[weight][kind] for weight in weights]


class Lamb(Adam):
    """LAMB (You et al. 2020): Adam's direction, with a tensor's step in proportion to its norm."""

    def update(self, group: Group, weights: list[Tensor], gradients: list[Tensor]) -> None:
        config, count = self.config, self.count.double()
        means, squares = self.moments("mean", weights), self.moments("square", weights)
        self.decay(means, 1 - config.beta1)
        torch._foreach_add_(means, gradients, alpha=1 - config.beta1)
        self.decay(squares, 1 - config.beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - config.beta2)
        deviations = torch._foreach_div(squares, (1 - config.beta2**count).float())
        torch._foreach_sqrt_(deviations)
        torch._foreach_add_(deviations, config.epsilon)
        updates = torch._foreach_div(means, (1 - config.beta1**count).float())
        torch._foreach_div_(updates, deviations)
        torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
        weight_norms, update_norms = map(self.sharding.norms, (weights, list(updates)))
        trust = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1)
        torch._foreach_addcmul_(weights, updates, list(trust * (1 - self.skips)), -group["lr"])


class Muon(Adam):
    """Muon (Jordan et al. 2024): orthogonalised Nesterov momentum on matrices, Adam on the rest."""

    query_group = 1  # The query heads that share a key head.

    def update(self, group: Group, weights: list[Tensor], gradients: list[Tensor]) -> None:
        if not group["layer_matrices"]:
            super().update(group, weights, gradients)
            return
        means = self.moments("mean", weights)
        self.decay(means, 1 - MUON_MOMENTUM)
        torch._foreach_add_(means, gradients, alpha=1 - MUON_MOMENTUM)
        directions = torch._foreach_lerp(gradients, means, MUON_MOMENTUM)
        self.decay(weights, group["lr"] * group["weight_decay"])
        by_shape = defaultdict(list)  # Matrices of one shape share their matmuls.
        for name, weight, direction in zip(group["names"], weights, directions, strict=True):
            blocks = (_wide_blocks(name, each, self.query_group) for each in (weight, direction))
            for pair in zip(*blocks, strict=True):
                by_shape[pair[0].shape].append(pair)
        for shape, pairs in by_shape.items():
            stack = torch.stack([direction for _, direction in pairs])
            # A GPU computes all of them faster than it could receive the other ranks' shares.
            updates = (World() if stack.is_cuda else self.sharding.world).map(orthogonalise, stack)
            updates *= 1 - self.skips
            size = group["lr"] * ADAM_UPDATE_SIZE * max(shape) ** 0.5
            torch._foreach_add_([block for block, _ in pairs], list(updates), alpha=-size)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Move the singular values of [count, rows, columns] near 1; cheapest if rows <= columns."""
    a, b, c = NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def _wide_blocks(name: str, matrix: Tensor, query_group: int) -> list[Tensor]:
    """Views of the separate projections in a matrix, each with no more rows than columns."""
    parts, keys = name.split("."), len(matrix) // (query_group + 2)
    blocks = matrix.chunk(2 if "key_value" in parts else 1)
    if "qkv" in parts:
        blocks = matrix.split([len(matrix) - 2 * keys, keys, keys])
    return [block.T if len(block) > block.shape[1] else block for block in blocks]


def build_optimizer(
    config: OptimizerConfig, network: nn.Module, sharding: Sharding | None = None
) -> Optimizer:
    """Two groups of trained weights: the layers' matrices, which alone decay, and the rest."""
    sharding = sharding or Sharding(World())
    matrices = {f"{n}.weight" for n, m in network.named_modules() if isinstance(m, nn.Linear)}
    groups = []
    for is_matrix, decay in (True, config.weight_decay), (False, 0.0):
        named = [(name, sharding.local(w)) for name, w in network.named_parameters()]
        if own := {n: w for n, w in named if w.requires_grad and (n in matrices) == is_matrix}:
            group = {"params": list(own.values()), "names": list(own), "weight_decay": decay}
            groups.append(group | {"layer_matrices": is_matrix})
    if config.custom:
        # The schedule sets each group's "lr" before every step.
        return optimizer_target(config.custom)(
            params=groups, lr=1.0, weight_decay=config.weight_decay
        )
    optimizer = {"noam": Adam, "lamb": Lamb, "muon": Muon}[config.name](groups, config, sharding)
    if isinstance(optimizer, Muon) and isinstance(network, Transformer):
        optimizer.query_group = network.config.heads // network.config.key_heads
    return optimizer


def take_step(optimizer: Optimizer, rate: float, clipping: Clipping | None = None) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
    if clipping is None:
        optimizer.step()
    elif type(optimizer) is Adam and not optimizer.config.l2:
        optimizer.step(clipping.skips, clipping.divisor)
    elif isinstance(optimizer, Adam):
        clipping.apply()
        optimizer.step(clipping.skips)
    elif not clipping.skips:  # A wait for the device: a user's optimizer cannot skip there.
        clipping.apply()
        optimizer.step()


def pack_state(optimizer: Optimizer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its state as tensors, such as mean/NAME, and as JSON for all that is no tensor."""
    state, names = optimizer.state_dict(), _names(optimizer)
    flat: dict[str, Any] = {}
    for owner, entry in state["state"].items():
        is_weight = isinstance(owner, int)
        flat |= (
            {f"{k}/{names[owner]}": v for k, v in entry.items()} if is_weight else {owner: entry}
        )
    groups = [
        {k: v for k, v in g.items() if k not in ("params", "names")} for g in state["param_groups"]
    ]
    tensors = {key: value for key, value in flat.items() if isinstance(value, Tensor)}
    return tensors, {"state": {k: v for k, v in flat.items() if k not in tensors}, "groups": groups}


def restore_state(optimizer: Optimizer, tensors: dict[str, Tensor], rest: dict[str, Any]) -> None:
    """Undo `pack_state`."""
    numbers = {name: number for number, name in enumerate(_names(optimizer))}
    state: dict[Any, Any] = {}
    for key, value in (tensors | rest["state"]).items():
        kind, _, name = key.rpartition("/")
        if name in numbers:
            state.setdefault(numbers[name], {})[kind] = value
        else:
            state[key] = value
    groups = optimizer.state_dict()["param_groups"]
    for group, stored in zip(groups, rest["groups"], strict=False):
        group.update(stored)
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _names(optimizer: Optimizer) -> list[str]:
    return [name for group in optimizer.param_groups for name in group["names"]]


def optimizer_target(config: dict[str, Any]) -> Target:
    return Target("optimizer", config, ["params"], ["lr", "weight_decay"])


def check_optimizer(config: OptimizerConfig) -> None:
    """Try a user's optimizer on a few weights: it must take steps, and resume exactly."""
    target = optimizer_target(config.custom or {})

    def steps(restart_at: int | None) -> Tensor:
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
        optimizer = build_optimizer(config, network)
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"{target} must be a subclass of torch.optim.Optimizer.")
        for step in range(4):
            if step == restart_at:
                tensors, rest = pack_state(optimizer)
                optimizer = build_optimizer(config, network)
                restore_state(optimizer, tensors, _through_json(rest, target))
            for weight in network.parameters():
                weight.grad = torch.randn_like(weight)
            take_step(optimizer, 0.01)
            if any(weight.grad is None for weight in network.parameters()):
                raise UserError(f"{target} must leave each `.grad` in place. mtgraph zeroes them.")
        return nn.utils.parameters_to_vector(network.parameters())

    with torch.random.fork_rng([]), reported(target):
        straight, resumed = steps(None), steps(2)
    if not straight.isfinite().all():
        raise UserError(f"{target} made the weights infinite or NaN within four steps.")
    if not torch.equal(straight, resumed):
        raise UserError(
            f"{target} takes other steps after a resume. Keep all that it remembers in "
            "`self.state` or in its parameter groups."
        )


def _through_json(state: dict[str, Any], target: Target) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(state))
    except TypeError as error:
        raise UserError(
            f"The state of {target} cannot be stored ({error}). Let each entry of `self.state[p]` "
            "be one tensor, or numbers and text."
        ) from None


def build_schedule(config: RunConfig, last: float) -> Callable[[int], float]:
    """From the step, which counts from 1, to its rate. `last` is the run's `last_step`."""
    optimizer, dim = config.optimizer, config.model.dim
    end = optimizer.decay_steps or last
    target = schedule_target(config.schedule) if config.schedule else None
    if math.isinf(end) and ("last_step" in target.takes if target else optimizer.decay_power):
        raise UserError(
            f"{target or 'optimizer.decay_power'} needs an end to decay towards. Set "
            "trainer.max_steps or trainer.max_epochs."
        )
    if target is None:
        return partial(learning_rate, optimizer, dim, last=end)

    def own_rate(step: int) -> float:
        given = {"peak_rate": optimizer.peak(dim), "warmup_steps": optimizer.warmup_steps}
        with reported(target):
            rate = target(step=step, last_step=end, **given)
        if not (isinstance(rate, Real) and 0 <= float(rate) < math.inf):
            raise UserError(f"{target} gave {rate!r} at step {step}. Return a float, 0 or more.")
        return float(rate)

    for step in {1, 2, min(optimizer.warmup_steps + 1, end), min(end, 10**6)}:
        own_rate(int(step))
    return own_rate


def schedule_target(config: dict[str, Any]) -> Target:
    return Target("schedule", config, ["step"], ["last_step", "peak_rate", "warmup_steps"])


def learning_rate(config: OptimizerConfig, dim: int, step: int, last: float) -> float:
    """Warm up linearly, hold, then decay.

    A polynomial decay makes its last and smallest update at step `last`.
    """
    peak, decay_start = config.peak(dim), config.warmup_steps + config.hold_steps
    if step <= decay_start:
        return peak * min(1.0, step / config.warmup_steps)
    if config.decay_power is None:
        return peak * (decay_start / step) ** 0.5
    steps_left = max(0, last + 1 - step)
    return peak * (steps_left / (steps_left + step - decay_start)) ** config.decay_power


def last_step(config: RunConfig, steps_in_all_epochs: int | None) -> float:
    """Where the limits on steps and epochs end the run; infinite if there are none."""
    limits = config.trainer.max_steps, steps_in_all_epochs, config.optimizer.decay_steps
    return min(limit or math.inf for limit in limits)
