import weakref

import pytest
import safetensors.torch
import torch

from mtgraph.model import tensor_files
from mtgraph.model.folder import weight_shapes
from mtgraph.model.tensor_files import (
    DTYPES,
    LazyTensors,
    open_tensors,
    read_tensors,
    replace_tensors,
    write_shard,
    write_tensors,
)
from mtgraph.storage import DamagedError

TABLE = torch.arange(15.0).view(5, 3)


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


def write_in_shards(path, table, cuts=(0, 3, 5, 5)):
    names = []
    for number, rows in enumerate(map(slice, cuts, cuts[1:])):
        own = {"table": table[rows]} | ({"count": table.sum()} if number == 1 else {})
        names += write_shard(path, number, own, {"table": rows})
    replace_tensors(path, {}, names)
    return [path.with_name(name) for name in names]


def test_any_rows_are_read_from_shards(tmp_path):
    write_in_shards(path := tmp_path / "model.safetensors", TABLE)
    found = open_tensors(path)
    assert found["count"][...] == TABLE.sum()
    for rows in [..., *(slice(start, stop) for start in range(7) for stop in range(start, 7))]:
        assert torch.equal(found["table"][rows], TABLE[rows])
    assert weight_shapes(tmp_path) == {"table": [5, 3], "count": []}


@pytest.mark.parametrize("damage", ["flipped", "missing", "reordered"])
def test_damage_to_shards_or_their_list_is_found(tmp_path, damage):
    first, second, _ = write_in_shards(path := tmp_path / "model.safetensors", TABLE)
    if damage == "flipped":
        second.write_bytes(second.read_bytes()[:-1] + b"?")
    elif damage == "missing":
        second.unlink()
    else:
        one, other = first.name.encode(), second.name.encode()
        path.write_bytes(one.join(x.replace(one, other) for x in path.read_bytes().split(other)))
    with pytest.raises(DamagedError, match=(path if damage == "reordered" else second).name):
        read_tensors(path)


def test_shards_are_replaced_as_one_and_leave_nothing_behind(tmp_path, monkeypatch):
    write_in_shards(path := tmp_path / "model.safetensors", TABLE)
    opened, listed = open_tensors(path), tensor_files.shards_of

    def replaced_meanwhile(*arguments):
        monkeypatch.undo()
        write_in_shards(path, -TABLE, (0, 1, 5))
        return listed(*arguments)

    monkeypatch.setattr(tensor_files, "shards_of", replaced_meanwhile)
    assert torch.equal(read_tensors(path)["table"], -TABLE)
    assert torch.equal(opened["table"][...], TABLE) and len(list(tmp_path.iterdir())) == 3
    replace_tensors(path, {"table": TABLE}, [])
    assert list(tmp_path.iterdir()) == [path]
