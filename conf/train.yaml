# Each group is a directory beside this file, with one file for each option.
# `rnnlab train model=gru --cfg job` prints the composed config. `fit` in jobs/train.py runs it.
defaults:
  - _self_
  - data: ptb
  - trainer: default
  - optimizer: muon
  - callbacks: default
  - softmax: default
  - model: lstm # after the groups above, since a family may change their settings
  - logger: local
  - adapt: dynamic
  - experiment: null # a recipe that changes several groups
  - debug: null # a short run for finding faults
  - sweep: grid
  - quiet_hydra
  - override hydra/sweeper: rnnlab

seed: 0 # seeds the initial weights, dropout and the order of batches
run_dir: null # the run's directory; null: a new directory under runs/
resume: null # a run directory to continue
init_from: null # a run to fine-tune
imports: [] # .py files or modules that define your own classes
trial: null # set by a sweep
