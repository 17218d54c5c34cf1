"""`evaluate --snapshots` and `rollout --snapshots`: a training's snapshots, judged and plotted by step."""
