"""File readers, vocabularies and batching."""
