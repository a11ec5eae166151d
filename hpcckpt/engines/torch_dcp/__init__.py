"""PyTorch Distributed Checkpoint, with the state as DTensors in host memory."""
