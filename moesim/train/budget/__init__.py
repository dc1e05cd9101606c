"""The whole run: checkpoints, failures and spares, as an expected value and as a simulation."""
