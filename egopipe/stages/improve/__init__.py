"""Rounds of attempts and training, and the page of success by round."""
