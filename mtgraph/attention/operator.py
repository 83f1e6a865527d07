"""Attention as a custom operator, which torch.compile calls without looking inside.

An operator takes only tensors and numbers. So the edges travel behind an empty tensor, and the back
end's autograd graph goes from forward to backward in the same way. Any back end can thus serve any
batch, and neither choice compiles anything.

That graph holds the operator's inputs and its result. The compiler must not write over them.
"""

from typing import Any

import torch
from torch import Tensor

from mtgraph.kernels.triton.trial import apart


def carrier(load: object, rows: int, device: torch.device) -> Tensor:
    """A tensor of this length, whose memory keeps `load` alive. Its numbers mean nothing."""
    tensor = torch.empty(rows, dtype=torch.uint8, device=device)
    vars(tensor.untyped_storage())["load"] = load
    return tensor


def _load(tensor: Tensor) -> Any:
    return vars(tensor.untyped_storage())["load"]


@torch.library.custom_op("mtgraph::attend", mutates_args=())
def attend(
    bound: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    relative: Tensor | None,
    bias: Tensor | None,
    dropout: float,
    backend: str,
    cap: float,
) -> tuple[Tensor, Tensor]:
    """bound: carries `attention.attend`, given its edges. Returns its result, and the graph."""
    with apart():
        inputs = queries, keys, values, relative, bias
        q, k, v, table, by_type = leaves = [
            x if x is None else x.detach().requires_grad_() for x in inputs
        ]
        result = _load(bound)(
            q, k, v, relative=table, bias=by_type, dropout=dropout, backend=backend, cap=cap
        )
    graph = result, [x for x in leaves if x is not None]
    return result.detach().contiguous(), carrier(graph, 1, queries.device)


@torch.library.custom_op("mtgraph::attend_backward", mutates_args=())
def _gradients(graph: Tensor, grad: Tensor, like: list[Tensor]) -> list[Tensor]:
    """like: only tells the compiler the results' shapes."""
    result, leaves = _load(graph)
    found = torch.autograd.grad(result, leaves, grad, retain_graph=True, materialize_grads=True)
    return [x.contiguous() for x in found]


@attend.register_fake
def _(bound: Tensor, queries: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return queries.new_empty(queries.shape), queries.new_empty(1, dtype=torch.uint8)


@_gradients.register_fake
def _(graph: Tensor, grad: Tensor, like: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in like]


def _remember(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.forms = [x if x is None else (x.shape, x.dtype) for x in inputs[1:6]]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    like = [grad.new_empty(shape, dtype=dtype) for shape, dtype in filter(None, ctx.forms)]
    found = iter(_gradients(*ctx.saved_tensors, grad, like))
    return None, *(form and next(found) for form in ctx.forms), None, None, None


attend.register_autograd(_backward, setup_context=_remember)
