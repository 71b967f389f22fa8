"""The layer between this app and Flower's engines."""
