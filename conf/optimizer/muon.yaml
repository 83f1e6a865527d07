# Muon on the layers' matrices, with updates scaled to Adam's size, and Adam on the rest.
name: muon
peak_rate: 0.006
weight_decay: 0.1
