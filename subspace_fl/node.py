"""`python -m subspace_fl.node KEY=VALUE...`, which a node's start script calls."""

import sys

from subspace_fl.client.node import node_config_file
from subspace_fl.common.errors import UserError

if __name__ == "__main__":
    try:
        print(node_config_file(sys.argv[1:]))
    except UserError as error:
        sys.exit(f"Error: {error}")
