"""The operating system and the process: signals, files, quotas, devices, imports and TensorFlow's settings."""
