"""HPT as EgoVerse configures it: a stem for each input, one trunk, and flow-matching heads."""
