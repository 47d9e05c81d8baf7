"""The figures and the page of corpus_stats.py.

Version 1 of stats.json has:

- `format_version`, the corpora's `name` and `compared`, and `language`
- `stage`: the input's `script` and `fingerprint`, if it is one stage
- `thresholds`: `given`, `manifest` or `published`
- `sizes`, `tokens` and `sampled`, for the parts `kept`, `rejected` and `compared`: `documents` and UTF-8 `bytes`; the
  sum of `token_count`, if all have one; the documents measured. `sizes` has `rejected` only if all are saved.
- `median_characters` of the kept sample, the stage's `reasons`, and the number of `saved_rejected`
- `tables`, each with `key`, the number of `names`, `undercount` and `rows`. A row has `sizes` and a `name`, which is
  empty for documents without one and null for all others.
- `rules` and `scores`, each with `key`, `quantiles` at 0, 5, 50, 95 and 100%, the bins' `edges`, estimated `counts`,
  and a `threshold` with its `limit`, the shares `broken`, `alone`, `alone_in_text` and `broken_in_compared`, and
  `kept_at`
"""
