# rnnlab train -m sweep=feedforward model=feedforward
defaults: [grid, _self_]

name: feedforward_search
trials: 20
space:
  optimizer.lr: tag(log, interval(0.002, 0.03))
  model.context_size: range(2, 9)
  model.embedding_size: choice(50, 100, 200)
  model.hidden_size: choice(100, 200, 400)
  model.dropout: interval(0.0, 0.4)
