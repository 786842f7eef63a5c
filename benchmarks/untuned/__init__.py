"""How well the agents' defaults learn tasks that have no preset. See `python -m benchmarks.untuned --help`."""
