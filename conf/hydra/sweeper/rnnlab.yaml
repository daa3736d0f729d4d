_target_: hydra_plugins.rnnlab_sweeper.RnnlabSweeper
params: {} # as `sweep.space`
