defaults: [lstm, _self_]

cell: gru
