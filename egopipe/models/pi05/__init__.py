"""pi0.5: a SigLIP vision tower, a Gemma prefix, and an action expert that is trained by flow matching."""
