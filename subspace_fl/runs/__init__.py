"""The run folder: writing it safely, reading it back, and using the adapter in it."""
