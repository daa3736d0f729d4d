# @package _global_
# The default settings of pytorch/examples' word_language_model.
# Published, with model.tied=true and 6 epochs: test perplexity 110.44.
# Departures: the output bias starts from word frequencies; bfloat16 training where it is native.
defaults:
  - override /optimizer: sgd

model:
  embedding_size: 200
  hidden_size: 200
  layers: 2
  projection: false
  normalize: false
  tied: false
  dropout: 0.2
  regularizers:
    restart_rate: 0.0
data:
  batch_size: 20
  window: 35
softmax:
  samples: null
trainer:
  max_epochs: 40
