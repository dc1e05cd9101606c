"""What to run instead: plan search, sweeps and the placement optimiser."""
