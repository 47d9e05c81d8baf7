"""Token stores and the indexes over them."""
