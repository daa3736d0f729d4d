# @package _global_
# pytorch/examples' word_language_model with 650 units, tied. Published: test perplexity 75.96.
# Departures: the output bias starts from word frequencies; bfloat16 training where it is native.
defaults: [ptb_lstm_200]

model:
  embedding_size: 650
  hidden_size: 650
  tied: true
  dropout: 0.5
