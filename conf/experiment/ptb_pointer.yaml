# @package _global_
# The quickest way to test perplexity 75.96, for which pytorch/examples takes 40 epochs of 2 x 650.
model:
  embedding_size: 160
  hidden_size: 192
  mlp_size: 128
  dropout: 0.06
  spelling_weight: 0.7
  cooccurrence_std: 0.12
  head: pointer
  head_settings:
    window: 512
    key_size: 32
data:
  shift_windows: true
optimizer:
  lr: 0.015
  weight_decay: 0.06
  adamw_lr: 0.012
  adamw_weight_decay: 0.3
softmax:
  samples: 1024
trainer:
  max_steps: 1400
  check_val_every_n_epoch: 3
