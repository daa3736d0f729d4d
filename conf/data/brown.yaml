# The Brown corpus, split after 800,000 and 1,000,000 words as in Bengio et al. 2003.
defaults: [pipeline, _self_]

corpus: brown
path: null # brown.zip or an NLTK data folder; null: an installed copy, or else one download
unit: line
tokenizer: whitespace
min_count: 4
