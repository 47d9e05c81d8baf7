"""Common Crawl's lists, archives and index."""
