"""What is kept: run and study folders, checkpoints and the model bundle."""
