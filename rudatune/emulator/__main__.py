"""`python -m rudatune.emulator`, the same as `rudatune emulate`."""

import argparse
import sys

from rudatune.emulator import command

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m rudatune.emulator", description=command.__doc__)
    command.add_arguments(parser)
    sys.exit(command.run(parser.parse_args()))
