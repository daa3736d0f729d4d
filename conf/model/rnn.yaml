# Elman's network, as in Mikolov et al. 2010 when the cell is sigmoid.
defaults: [lstm, _self_]

cell: tanh
