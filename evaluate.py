"""The same as `rnnlab evaluate`."""

import sys

from rnnlab.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
