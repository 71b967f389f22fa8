"""Plumbing that every part uses: errors, the log, seeds, files and the cache."""
