"""The commands behind the documented figures."""
