"""From a source to a store: look it over, encode its frames on all cores, and say what was found."""
