"""Native vector envs as a worker's envs."""
