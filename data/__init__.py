"""Data curation: crawls (cc/), filters (filters/), conversion (formatting/) and packed tokens (tokenization/)."""
