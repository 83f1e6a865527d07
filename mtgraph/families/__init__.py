"""The families of pretrained models. A new one is a file here, and its entry in FAMILIES."""

from collections.abc import Mapping
from typing import Any

from mtgraph.families import bart, llama, t5
from mtgraph.families.family import Family

FAMILIES: dict[str, Family] = {
    family.name: family for family in (*bart.FAMILIES, *t5.FAMILIES, *llama.FAMILIES)
}


def family_of(origin: Mapping[str, Any] | None) -> Family | None:
    """The family that a stored model's `origin` names. None for a model of our own."""
    return FAMILIES.get(origin.get("family", "")) if origin else None
