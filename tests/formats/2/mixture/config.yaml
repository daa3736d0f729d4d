mixture:
- mogrifier
- ngram
data:
  corpus: text
  encoding: utf-8
  column: null
  separator: null
  path: toy.txt
  train: null
  valid: null
  test: null
  unit: auto
  keep_blank_lines: false
  document_start: null
  rules: 2
  tokenizer: word
  tokenizer_settings: null
  lowercase: false
  min_count: 2
  max_vocab: null
  vocabulary: null
  held_out: 0.05
  context: stream
  batch_size: 48
  window: 8
  vary_window: false
adapt:
  name: none
