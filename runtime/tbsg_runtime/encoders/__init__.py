"""Sentences and pictures to embeddings, on any backend."""
