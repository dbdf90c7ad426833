"""What to run: the schema, models, hardware, workloads and traces."""
