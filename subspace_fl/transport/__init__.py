"""Carrying requests and replies: in one process, on Flower's Ray, or between machines."""
