# @package _global_
# AWD-LSTM (Merity, Keskar and Socher 2017), with the settings of the authors' repository.
# Published: test perplexity 58.8. Their 57.3 needs a second, fine-tuning run, which is not made.
# Departures: the output bias starts from word frequencies; bfloat16 training where it is native.
defaults:
  - override /optimizer: sgd
  - override /model: awd_lstm

model:
  regularizers:
    restart_rate: 0.0
data:
  batch_size: 20
optimizer:
  lr: 30.0
  weight_decay: 1.2e-6
  plateau_factor: 1.0
softmax:
  samples: null
trainer:
  max_epochs: 500
