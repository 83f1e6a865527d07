import importlib
import sys
from types import ModuleType

import pytest

from mtgraph.user_code import UserCode, checksum

FILES = {
    "lab/__init__.py": "raise SystemExit('imported')\n",
    "lab/losses.py": "import json, torch\ndef focal():\n    from .parts.scale import GAMMA\n",
    "lab/parts/scale.py": "import lab_constants\n",
    "lab_constants.py": "GAMMA = 2\n",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in (FILES | {"lab/unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("lab_constants", None)


def test_the_copy_holds_the_modules_that_a_target_imports(folder):
    assert UserCode(["lab.losses.focal"]).files == {k: v.encode() for k, v in FILES.items()}
    assert checksum(["mtgraph.graphs.bpt"]) == ""


@pytest.mark.parametrize("name", [*FILES, "lab/unused.py"])
def test_the_checksum_follows_the_modules_in_use(folder, name):
    before = checksum(["lab.losses.focal"])
    (folder / name).write_text(FILES.get(name, "") + "GAMMA = 3\n")
    assert (checksum(["lab.losses.focal"]) != before) == (name in FILES)


def test_an_edit_that_is_not_loaded_differs_from_one_that_is(folder):
    module = importlib.import_module("lab_constants")
    sums = [checksum(["lab_constants.GAMMA"])]
    (folder / "lab_constants.py").write_text("GAMMA = 30\n")
    sums.append(checksum(["lab_constants.GAMMA"]))
    importlib.reload(module)
    assert len({*sums, checksum(["lab_constants.GAMMA"])}) == 3


CELL = """
SCALE = {"gamma": 2}
def helper(x, power=1): return [x * SCALE["gamma"] for _ in "a"]
class Base:
    def forward(self, x): return helper(x)
class Layer(Base):
    def __init__(self): super().__init__()
"""


@pytest.mark.parametrize(
    ("cell", "is_change"),
    [
        ("\n\n" + CELL, False),
        ("unrelated = 1", False),
        ("SCALE['gamma'] = 3", True),
        (CELL.replace("power=1", "power=2"), True),
        (CELL.replace("x * SCALE", "x + SCALE"), True),
        ("Base.forward = lambda self, x: x", True),
    ],
)
def test_the_checksum_follows_a_notebook(monkeypatch, cell, is_change):
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    exec(CELL, vars(notebook))
    before = checksum(["__main__.Layer"])
    exec(cell, vars(notebook))
    assert (checksum(["__main__.Layer"]) != before) == is_change
