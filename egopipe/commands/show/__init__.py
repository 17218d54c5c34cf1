"""`egopipe show`: pages that play episodes. They are views, so they have no receipt and no history."""
