mixture:
- lstm
- ngram
data:
  unit: auto
  keep_blank_lines: false
  document_start: null
  tokenizer: word
  lowercase: false
  min_count: 2
  max_vocab: null
  held_out: 0.05
  context: stream
  batch_size: 48
  window: 8
  vary_window: false
  corpus: text
  path: toy.txt
  train: null
  valid: null
  test: null
  encoding: utf-8
  column: null
  separator: null
adapt:
  name: none
