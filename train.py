"""The same as `rnnlab train`."""

import sys

from rnnlab.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
