"""What people are shown: occurrences, timelines and reports."""
