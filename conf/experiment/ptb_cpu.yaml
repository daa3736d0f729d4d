# @package _global_
# Reaches test perplexity 80.97, for which pytorch/examples takes 40 epochs of 2 x 650.
model:
  hidden_size: 512
  dropout: 0.2
optimizer:
  lr: 0.01
  weight_decay: 0.04
  adamw_lr: 0.007
  adamw_weight_decay: 0.7 # the embeddings overfit first, and this holds them better than dropout
  decay_fraction: 0.9
softmax:
  samples: 3072
  fit_temperature: true
trainer:
  max_epochs: 8
  check_val_every_n_epoch: 8
