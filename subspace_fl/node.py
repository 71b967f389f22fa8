"""The start script in a kit of version 0.2 calls this, and so stops before it starts a node."""

import sys

from subspace_fl.common.errors import OLD_KIT

if __name__ == "__main__":
    sys.exit(f"Error: {OLD_KIT}")
