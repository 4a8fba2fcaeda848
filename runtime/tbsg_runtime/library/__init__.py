"""A collection of encoded videos in LanceDB, and search across it."""
