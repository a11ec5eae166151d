"""What a checkpoint holds: the model, how devices share its state, and the values."""
