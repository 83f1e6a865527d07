# Direct preference optimisation: as cpo, but measured from the model that the run starts with.
_target_: mtgraph.training.losses.dpo
