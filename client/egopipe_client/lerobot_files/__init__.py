"""Write a LeRobot v3.0 dataset: the client's recordings, recorded rollouts and exports.

egopipe and its client are installed apart, and the files of `egopipe/data/lerobot_files/` are links to those
in the client. They may therefore import each other, but neither package.
"""
