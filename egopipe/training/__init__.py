"""The one training loop, and what it needs: data, optimizer, checkpoints, ranks and compilation."""
