"""`egopipe compare`: judge model files against one another, in a simulator, on recordings or by trials."""
