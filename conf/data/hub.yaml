# A Hugging Face data set.
defaults: [pipeline, _self_]

corpus: hub
name: ???
subset: null
column: null # null: `text`, or the only column
