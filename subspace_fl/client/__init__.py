"""What runs on a client: the work on one request, and a deployed node's own rules."""
