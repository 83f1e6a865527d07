from unittest import mock

import pytest
import torch
from stand_in import on_stand_in

from mtgraph.attention import dispatch
from mtgraph.cli import doctor


def test_a_gpu_that_torch_cannot_use_is_a_fault(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(RuntimeError, match="There is a GPU here, but torch"):
        doctor._devices()


@on_stand_in
def test_a_fallback_does_not_pass_for_the_kernel():
    def load(name, load=dispatch.load):
        if name in ("tiles", "triton"):
            raise RuntimeError("Failed to find C compiler")
        return load(name)

    untried = {"passes": dispatch.passes.__wrapped__, "failures": {}}
    with mock.patch.multiple(dispatch, load=load, **untried), pytest.raises(RuntimeError) as error:
        doctor._back_ends()
    assert str(error.value).startswith("auto on cuda fell back to sdpa and torch.")
    assert "triton failed: RuntimeError: Failed to find C compiler" in str(error.value)
