"""From Common Crawl to a corpus."""
