"""`torchrun -m forgeway.trainer` is `forgeway trainer` on each rank."""

import sys

from forgeway.cli import main

sys.argv.insert(1, "trainer")
main()
