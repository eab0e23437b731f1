"""`python -m rudatune`, the same as the `rudatune` command."""

import sys

from rudatune.cli import main

if __name__ == "__main__":
    sys.exit(main())
