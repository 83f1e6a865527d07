"""The largest graphs that are built. Each limit is checked before the memory is taken."""

from mtgraph.errors import UserError

MAX_TOKENS = 1_000_000
MAX_EDGES = 100_000_000
MAX_BATCH_EDGES = 1_000_000_000  # The kernels number a batch's edges in int32.
MAX_TYPES = 100_000  # Each has a learnt vector in each layer.
MAX_LABELS = 1000
MAX_PARTS = 16
SETTINGS = {
    "k": (1, 1024),
    "clip": (0, 32),
    "size": (1, 65_536),
    "stride": (1, 65_536),
    "max_distance": (0, 16_384),
    "window": (0, 65_536),
    "decoder_window": (0, 65_536),
    "near": (0, MAX_TOKENS),
    "budget": (16, MAX_TOKENS),
    "reach": (1, 1024),
    "matches": (0, 24),
    "before": (0, 64),
}


def check_settings(**settings: int) -> None:
    """Of the built-in graphs."""
    for key, value in settings.items():
        least, most = SETTINGS[key]
        if type(value) is not int or not least <= value <= most:
            raise UserError(
                f"graph.{key}={value} is not possible. Use a whole number from {least} to {most:,}."
            )


def check_tokens(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise UserError(
            f"A graph may have up to {MAX_TOKENS:,} tokens, not {tokens:,}. Use shorter sequences."
        )


def check_edges(edges: int, tokens: int) -> None:
    if edges > MAX_EDGES:
        raise UserError(
            f"The graph of {tokens:,} tokens would have {edges:,} edges, and the limit is "
            f"{MAX_EDGES:,}. Use shorter sequences (dataset.context), or a sparser graph."
        )


def check_batch_edges(edges: int) -> None:
    if edges > MAX_BATCH_EDGES:
        raise UserError(
            f"A batch would have {edges:,} edges, and the limit is {MAX_BATCH_EDGES:,}. Lower "
            "trainer.micro_batch_tokens or, to translate, --batch-tokens."
        )
