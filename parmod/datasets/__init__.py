"""Recorded episodes: reading and checking them, and writing them in Minari's format."""
