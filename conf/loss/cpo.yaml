# Contrastive preference optimisation, on a source with a chosen and a rejected translation.
_target_: mtgraph.training.losses.cpo
