"""A small flow-matching policy that trains in minutes on a laptop: keypoints from each camera, and an MLP."""
