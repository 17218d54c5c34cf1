"""A small flow-matching policy that learns in minutes on a laptop: keypoints from each camera, and an MLP."""
