"""Any input as standard records, and subsets of them."""
