# @package _global_
# The Kneser-Ney 5-gram. Published: test perplexity 141.2 (Mikolov 2012, table 4.1).
defaults:
  - override /model: ngram

model:
  order: 5
