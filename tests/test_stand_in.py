"""The stand-in GPU refuses and counts what a real one refuses and waits for."""

import pytest
import torch
from stand_in import counting, on_stand_in


@on_stand_in
def test_devices_do_not_mix():
    x = torch.arange(3.0, device="cuda")
    assert x.is_cuda and (x * torch.tensor(2.0)).tolist() == [0, 2, 4]
    for mixed in (
        lambda: x + torch.ones(3),
        lambda: x + torch.ones(3, device="cuda:1"),
        lambda: torch.ones(3)[x.long()],
        lambda: x.index_select(0, torch.tensor([1])),
        lambda: torch.zeros(()).add_(x.sum()),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


@on_stand_in
def test_waits_and_uploads_are_counted():
    host = torch.arange(3)
    pinned = host.pin_memory()
    cases = [  # With their waits, uploads and unpinned uploads.
        (lambda x: (x * 2).sum()[None].repeat(2).masked_fill(x[:2] > 0, 1), 0, 0, 0),
        (lambda x: x.repeat_interleave(x, output_size=3), 0, 0, 0),
        (lambda x: x.to("cpu", non_blocking=True), 0, 0, 0),
        (lambda x: x.repeat_interleave(x), 1, 0, 0),
        (lambda x: x.tolist(), 1, 0, 0),
        (lambda x: bool(x.any()), 1, 0, 0),
        (lambda x: x[x > 0], 1, 0, 0),
        (lambda x: x.unique(), 1, 0, 0),
        (lambda x: torch.cuda.synchronize(), 1, 0, 0),
        (lambda x: x[host], 1, 1, 1),
        (lambda x: x[[0, 1]], 1, 1, 1),
        (lambda x: x.index_put((x,), torch.tensor(1)), 1, 1, 1),
        (lambda x: x.new_tensor([1]), 1, 1, 1),
        (lambda x: pinned.cuda(), 1, 1, 0),
        (lambda x: host.to(x.device, non_blocking=True), 0, 1, 1),
        (lambda x: x[1:].copy_(pinned[1:], non_blocking=True), 0, 1, 0),
    ]
    for mode in torch.enable_grad, torch.inference_mode:
        for number, (work, *expected) in enumerate(cases):
            x = host.cuda()
            with mode(), counting() as counts:
                work(x)
            found = [c.total() for c in (counts.waits, counts.uploads, counts.unpinned)]
            assert found == expected, (number, mode)


@on_stand_in
def test_autocast_and_the_generator_are_the_devices_own():
    x, before = torch.ones(8, 8, device="cuda"), torch.get_rng_state()
    with torch.autocast("cuda", torch.bfloat16):
        assert [(x @ x).dtype, (x @ x).softmax(1).dtype] == [torch.bfloat16, torch.float32]
    masks = []
    for seed in 1, 2, 1:
        torch.cuda.manual_seed(seed)
        masks.append(torch.nn.functional.dropout(x).tolist())
    assert masks[0] == masks[2] != masks[1]
    assert torch.equal(torch.get_rng_state(), before)
