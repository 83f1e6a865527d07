from mtgraph.distributed.world import Agreement

__all__ = ["Agreement"]
