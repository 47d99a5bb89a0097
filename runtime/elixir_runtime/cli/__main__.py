"""`python -m elixir_runtime.cli`, which is how a launcher starts `elixir-run`."""

import sys

from .command import main

sys.exit(main())
