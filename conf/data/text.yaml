# data=text. `python docs/write_settings.py` generates this file from the code.
# User-provided text files. A subclass finds and reads other kinds of file.
corpus: text # the registered name of the corpus class
train: null # the training data: one path or hub split, or a list of them
valid: null # the validation data; null: found by name, or split from `train`
test: null # the test data; null: found by name, or split from `train`
split_column: split # the column, if a table has it, that names each row's split
encoding: utf-8 # the files' text encoding
column: null # a table's text column, by name or number; null: found by name
separator: null # the column delimiter; null: the header's, or by suffix
quoting: null # whether cells may be quoted; null: by suffix
path: null # a file or a directory, instead of `train`
unit: auto # the text unit that each end-of-sentence token follows
keep_blank_lines: false # count a blank line as a sentence
document_start: null # a regular expression; null: each file or row is a document
tokenizer: word # word, whitespace, char, byte, bpe, your own, a .json or a .model file
tokenizer_settings: null # the tokenizer's constructor arguments
lowercase: false # fold the text to lower case
min_count: 2 # rarer words become <unk>
max_vocab: null # the maximum vocabulary size; bpe: 4,000
vocabulary: null # a word list, or a model whose tokenizer and words are used
held_out: 0.05 # the fraction of text for each missing split
context: stream # whether the state carries across sentences
batch_size: null # sequences in a batch, over all processes together; null: 48, or fewer for a small corpus
window: 32 # the BPTT length
vary_window: false # draw each step's BPTT length at random, as AWD-LSTM does
shift_windows: false # start each later epoch at a random position of the text
