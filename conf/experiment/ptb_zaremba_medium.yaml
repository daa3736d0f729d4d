# @package _global_
# The medium LSTM of Zaremba, Sutskever and Vinyals 2014. Published: test perplexity 82.7.
# Departures: the rate falls by 1.2 on each plateau, not in every epoch after the sixth, and the
# initial weights are PyTorch's;
# the output bias starts from word frequencies; bfloat16 training where it is native.
defaults: [ptb_lstm_650]

model:
  tied: false
# The paper sums the loss over the 35 steps, with rate 1 and gradients clipped at 5.
optimizer:
  lr: 35.0
  plateau_factor: 0.8333
trainer:
  max_epochs: 39
  gradient_clip_val: 0.1429
