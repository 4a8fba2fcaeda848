"""What every other room stands on: errors, limits, defaults, notes and progress."""
