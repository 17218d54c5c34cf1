"""`evaluate --snapshots` and `rollout --snapshots`: a training's metrics at each of its snapshots."""
