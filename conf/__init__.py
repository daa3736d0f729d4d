"""Hydra config groups, installed as `rnnlab.conf`."""
