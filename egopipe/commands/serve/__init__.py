"""`egopipe serve`: serve a policy over openpi's websocket protocol."""
