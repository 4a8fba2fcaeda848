"""A bundle on disk, its self-check, and the retriever that serves it."""
