"""Measure values: the statistics of one checkpoint, and the differences between two.

Both stream their sources through `scan`, and work on pieces that fit the processor's cache.

- `stats`: stats.py makes frames of survey.py's verdicts, which rest on a `Tally` of each shard.
- `diff`: pairing.py pairs the keys, tensors.py and objects.py compare each pair, and diff.py shows
  the result. A `Delta` is what is known of one difference.

Tallies and deltas add up exactly, so no result depends on how the work was divided.
"""
