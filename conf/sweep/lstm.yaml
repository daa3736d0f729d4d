# rnnlab train -m sweep=lstm
defaults: [grid, _self_]

name: lstm_search
trials: 20
space: # in Hydra's sweep syntax: interval, range or choice
  optimizer.lr: tag(log, interval(0.004, 0.04))
  optimizer.adamw_lr: tag(log, interval(0.002, 0.015))
  optimizer.adamw_weight_decay: tag(log, interval(0.03, 0.5))
  model.dropout: interval(0.0, 0.4)
  model.hidden_size: choice(256, 384, 512)
