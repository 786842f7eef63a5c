"""Exports a trained agent's greedy policy, checks it and measures it."""
