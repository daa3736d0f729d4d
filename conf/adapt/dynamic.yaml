# Dynamic evaluation (Krause et al. 2017). The paper's rule exactly: max_step=null guard=false.
name: dynamic
update: rms # sgd, rms (training statistics) or rmsprop (a running mean)
decay: rms # towards the trained weights: none, uniform or rms
segment: 20 # tokens, or `sentence`
lr: null # null: tuned, or a typical value if tune is false
decay_rate: null # null: a typical value for the segment
epsilon: 2.0e-5
memory: 0.99
max_step: 0.1
guard: true

tune: true
tune_decay: false
tune_tokens: 6000
statistics_batches: 50
splits: [test]
max_tokens: 250000
restart: never # or document
