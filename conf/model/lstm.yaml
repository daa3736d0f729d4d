family: recurrent
cell: lstm # lstm, gru, tanh or sigmoid
embedding_size: 256 # null: words index the first layer's weights directly
hidden_size: 384
layers: 1
skip_connections: false # input to every layer, every layer to the output
projection: true # to the embedding size, before the head
normalize: true # RMS norm after the embedding, layer norm before the head
tied: true
head: softmax # or adaptive, for large vocabularies; needs tied=false
dropout: 0.1
regularizers:
  input_dropout: null # null: as `dropout`
  hidden_dropout: null
  word_dropout: 0.0
  weight_dropout: 0.0
  locked: false
  activation_penalty: 0.0
  temporal_penalty: 0.0
  restart_rate: 0.03 # of sentences, begun from the initial state as in `score` and `generate`
