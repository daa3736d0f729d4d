# For wandb's own sweeps, not for Hydra: wandb sweep conf/sweep/wandb/lstm.yaml
method: bayes
run_cap: 20
metric:
  name: valid/best_perplexity
  goal: minimize
parameters:
  optimizer.lr: {distribution: log_uniform_values, min: 0.004, max: 0.04}
  optimizer.adamw_lr: {distribution: log_uniform_values, min: 0.002, max: 0.015}
  model.dropout: {distribution: uniform, min: 0.0, max: 0.4}
  model.hidden_size: {values: [256, 384, 512]}
command:
  - ${env}
  - rnnlab
  - train
  - logger=wandb
  - trial={test:false} # a trial does not meet the test text
  - ${args_no_hyphens}
