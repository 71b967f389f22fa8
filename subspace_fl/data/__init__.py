"""From a user's files to each client's tokenised rows."""
