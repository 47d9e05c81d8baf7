"""Models, and the sweep that scores them."""
