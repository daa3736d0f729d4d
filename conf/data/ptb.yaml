# Penn Treebank with Mikolov's preprocessing.
defaults: [pipeline, _self_]

corpus: ptb
unit: line
tokenizer: whitespace
min_count: 1
