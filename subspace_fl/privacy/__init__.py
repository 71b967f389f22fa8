"""What keeps a node's numbers from the server, as plain functions of arrays and keys."""
