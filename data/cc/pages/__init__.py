"""From WARC records to texts, and the stages that do so."""
