"""The only Hydra code: configs, the `train` and `evaluate` jobs, worker processes and sweeps."""
