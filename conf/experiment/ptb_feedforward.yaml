# @package _global_
# Bengio's network. Published: test perplexity 140.2 (Mikolov 2012, table 4.1).
# Departures: AdamW, dropout and a sampled softmax in training; the sizes are ours;
# the output bias starts from word frequencies; bfloat16 training where it is native.
defaults:
  - override /optimizer: adamw
  - override /model: feedforward

model:
  context_size: 5
  embedding_size: 128
  hidden_size: 256
  dropout: 0.1
optimizer:
  lr: 0.003
data:
  batch_size: 32
trainer:
  max_epochs: 4
  check_val_every_n_epoch: 2
