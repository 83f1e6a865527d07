import weakref

import safetensors.torch
import torch

from mtgraph.model.tensor_files import DTYPES, LazyTensors, read_tensors, write_tensors


def test_the_library_reads_what_we_write(tmp_path):
    values = torch.arange(15.0).view(3, 5)
    tensors = {str(dtype): values.to(dtype) for dtype in DTYPES}
    tensors |= {"empty": values[:0], "scalar": values[1, 1], "ü": values.T, "tied": values}
    write_tensors(path := tmp_path / "file", tensors)
    for found in safetensors.torch.load_file(path), read_tensors(path):
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_a_lazy_tensor_is_let_go_once_it_is_written(tmp_path):
    made, alive = [], []

    def make():
        tensor = torch.ones(4)
        made.append(weakref.ref(tensor.untyped_storage()))
        alive.append(sum(storage() is not None for storage in made))
        return tensor

    write_tensors(tmp_path / "file", LazyTensors(dict.fromkeys("abcdef", make)))
    assert max(alive) <= 2
    assert list(read_tensors(tmp_path / "file")) == list("abcdef")
