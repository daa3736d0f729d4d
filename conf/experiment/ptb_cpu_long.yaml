# @package _global_
# Reaches test perplexity 75.96, which pytorch/examples reaches with tied weights.
defaults: [ptb_cpu, _self_]

model:
  dropout: 0.25
optimizer:
  adamw_lr: 0.005
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 20
