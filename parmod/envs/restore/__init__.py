"""Saves an env in mid-episode, and rebuilds it in another process."""
