# Data parallelism over every GPU, or over two processes on a CPU.
defaults: [default, _self_]

strategy: ddp
devices: auto
