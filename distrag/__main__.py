"""``python -m distrag``."""

import sys

from distrag.cli import main

if __name__ == "__main__":
    sys.exit(main())
