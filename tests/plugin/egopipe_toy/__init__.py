"""A package that extends egopipe from outside, through its entry points."""
