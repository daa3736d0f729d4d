# @package _global_
# The Kneser-Ney 5-gram of Bengio et al. 2003. Published: test perplexity 321, on a copy of Brown
# with another vocabulary, so only ratios to this model compare with the paper's.
defaults:
  - ptb_kn5
  - override /data: brown
