"""Adam, LAMB and Muon. Their state is a dict of named tensors, ready for safetensors."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from mtgraph.config.training import OptimizerConfig
from mtgraph.distributed.world import World

MUON_MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
# An orthogonal update times this and the root of its longer side has Adam's usual size.
ADAM_UPDATE_SIZE = 0.2
FUSED_PROJECTIONS = {"qkv": 3, "key_value": 2}


class Optimizer:
    """Updates a network from its `.grad`s. Weight decay is decoupled, on the layers' matrices."""

    def __init__(self, config: OptimizerConfig, network: nn.Module, world: World) -> None:
        self.config, self.world = config, world
        self.weights = dict(network.named_parameters())
        self.matrices = [name for name, w in self.weights.items() if _is_layer_matrix(name, w)]
        self.others = [name for name in self.weights if name not in self.matrices]
        adaptive = self.others if config.name == "muon" else list(self.weights)
        self.mean = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
        self.square = {name: torch.zeros_like(self.weights[name]) for name in adaptive}
        self.updates = next(network.parameters()).new_zeros(())

    def state(self) -> dict[str, Tensor]:
        """The live tensors: copying into them restores the optimizer."""
        means = {f"mean/{name}": tensor for name, tensor in self.mean.items()}
        squares = {f"square/{name}": tensor for name, tensor in self.square.items()}
        return {"updates": self.updates, **means, **squares}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        on_matrices, on_others = {
            "noam": (self._adam, self._adam),
            "lamb": (self._lamb, self._lamb),
            "muon": (self._muon, self._adam),
        }[self.config.name]
        on_matrices(self.matrices, rate, self.config.weight_decay)
        on_others(self.others, rate, 0.0)
        self.updates += 1

    def _select(self, names: list[str]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        weights: list[Tensor] = [self.weights[name] for name in names]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        return weights, gradients, [self.mean[name] for name in names]

    def _adam(self, names: list[str], rate: float, decay: float) -> None:
        # The function, since the class of that name spends seconds importing the compiler.
        adamw(
            *self._select(names),
            exp_avg_sqs=[self.square[name] for name in names],
            max_exp_avg_sqs=[],
            state_steps=list(self.updates.repeat(len(names))),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=self.config.beta1,
            beta2=self.config.beta2,
            eps=self.config.epsilon,
            lr=rate,
            weight_decay=decay,
        )

    def _lamb(self, names: list[str], rate: float, decay: float) -> None:
        """Adam's direction, with each tensor's step in proportion to its norm."""
        config, count = self.config, self.updates + 1
        weights, gradients, means = self._select(names)
        squares = [self.square[name] for name in names]
        torch._foreach_lerp_(means, gradients, 1 - config.beta1)
        torch._foreach_mul_(squares, config.beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - config.beta2)
        deviations = torch._foreach_div(squares, 1 - config.beta2**count)
        torch._foreach_sqrt_(deviations)
        torch._foreach_add_(deviations, config.epsilon)
        updates = torch._foreach_div(means, 1 - config.beta1**count)
        torch._foreach_div_(updates, deviations)
        torch._foreach_add_(updates, weights, alpha=decay)
        weight_norms = torch.stack(torch._foreach_norm(weights))
        update_norms = torch.stack(torch._foreach_norm(updates))
        trust = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1)
        torch._foreach_addcmul_(weights, updates, list(trust), -rate)

    def _muon(self, names: list[str], rate: float, decay: float) -> None:
        """Nesterov momentum, orthogonalised. Matrices of one shape share their matmuls."""
        weights, gradients, means = self._select(names)
        torch._foreach_lerp_(means, gradients, 1 - MUON_MOMENTUM)
        directions = torch._foreach_lerp(gradients, means, MUON_MOMENTUM)
        torch._foreach_mul_(weights, 1 - rate * decay)
        by_shape = defaultdict(list)
        for name, weight, direction in zip(names, weights, directions, strict=True):
            for pair in zip(_wide_blocks(name, weight), _wide_blocks(name, direction), strict=True):
                by_shape[pair[0].shape].append(pair)
        for shape, pairs in by_shape.items():
            stack = torch.stack([direction for _, direction in pairs])
            # A GPU computes all of them faster than it could receive the other ranks' shares.
            updates = (
                orthogonalise(stack) if stack.is_cuda else self.world.map(orthogonalise, stack)
            )
            size = rate * ADAM_UPDATE_SIZE * max(shape) ** 0.5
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


def _is_layer_matrix(name: str, weight: Tensor) -> bool:
    in_layer = name.startswith(("encoder_layers.", "decoder_layers."))
    return in_layer and weight.ndim == 2 and not name.endswith(".relative")


def _wide_blocks(name: str, matrix: Tensor) -> list[Tensor]:
    """Views of the separate projections in a matrix, each with no more rows than columns."""
    count = max(FUSED_PROJECTIONS.get(part, 1) for part in name.split("."))
    return [block.T if len(block) > block.shape[1] else block for block in matrix.chunk(count)]
