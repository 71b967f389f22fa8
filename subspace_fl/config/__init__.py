"""The run config. `keys` has every key once, and imports nothing but the standard library."""
