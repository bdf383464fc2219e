"""`python -m ferrule`, which is the same command as `ferrule`."""

import sys

from ferrule.cli import main

if __name__ == "__main__":
    sys.exit(main())
