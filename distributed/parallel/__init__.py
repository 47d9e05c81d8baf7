"""Building blocks of parallelism: expert dispatch and local shards. training/parallelize.py applies them."""
