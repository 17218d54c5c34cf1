"""`egopipe show`: a page that plays one episode. It is a view, so it has no receipt and no history."""
