# rnnlab makes its own run folders, so Hydra writes nothing and logs nothing.
defaults:
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: .
    subdir: .
