# @package _global_
# English to German, for longer. Published for a small Transformer: BLEU 41.02 (Wu et al. 2021).
defaults: [multi30k_sprint, _self_]

model:
  dropout: 0.2
  consistency: 2.0
optimizer:
  lr: 0.01
  weight_decay: 0.05
  adamw_lr: 0.005
  adamw_weight_decay: 0.3
  decay_fraction: 0.9
trainer:
  max_epochs: 12
  check_val_every_n_epoch: 4
