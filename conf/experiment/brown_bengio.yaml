# @package _global_
# The best single network of Bengio et al. 2003. Published: test perplexity 276, which is 0.86 of
# the 5-gram's, and 252 mixed with a trigram.
# Departures: AdamW and a sampled softmax in training;
# the output bias starts from word frequencies; bfloat16 training where it is native.
defaults:
  - override /data: brown
  - override /optimizer: adamw
  - override /model: feedforward

model:
  context_size: 4
  embedding_size: 30
  hidden_size: 100
  direct_connections: false
  dropout: 0.0
optimizer:
  lr: 0.008
  weight_decay: 0.15
data:
  batch_size: 32
trainer:
  max_epochs: 8
  check_val_every_n_epoch: 2
