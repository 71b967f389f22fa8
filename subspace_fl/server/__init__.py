"""What runs on the server: a run and its rounds, on plain values."""
