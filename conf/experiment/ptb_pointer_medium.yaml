# @package _global_
# Passes test perplexity 72.30, for which pytorch/examples takes 40 epochs of 2 x 1,500.
defaults:
  - ptb_pointer

model:
  dropout: 0.08
trainer:
  max_steps: -1
  max_epochs: 4
  check_val_every_n_epoch: 4
