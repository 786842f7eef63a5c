"""Off-policy evaluation: what a policy would have earned, from the episodes of another. It needs only NumPy."""
