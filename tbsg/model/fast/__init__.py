"""The `fast` localiser."""
