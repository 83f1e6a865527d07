# Label-smoothed cross-entropy, which is the default. This name is for sweeps.
{}
