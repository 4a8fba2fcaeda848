"""From rows and a sentence to moments: the spec, the pipeline, time and decoding."""
