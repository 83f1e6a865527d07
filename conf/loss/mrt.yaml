# Minimum risk: sample translations, score them, and make the better ones likelier.
_target_: mtgraph.training.losses.mrt
