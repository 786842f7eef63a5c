"""The agents that are made for datasets."""
