"""pi0.5: a SigLIP vision tower, a Gemma prefix, and an action expert that is trained by flow matching.

A step does less work than openpi's PyTorch step, with the same result. The vision tower sees only the images
that are present, in one pass. Each sample's tokens are packed, and padded only to the batch's longest. The
prefix's last layer computes just its keys and values. Attention is fused, and keeps one copy of the keys for
all heads. Rotary tables and masks are built once, not in every layer. Tokens and positions are computed on a
loader thread, so the model never reads a value back from the device.
"""
