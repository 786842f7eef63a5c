"""Where a job's metrics go besides metrics.jsonl: TensorBoard, MLflow and Weights & Biases."""
