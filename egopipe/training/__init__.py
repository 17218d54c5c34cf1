"""The training loop and its parts: data, optimizer, checkpoints, ranks and compilation."""
