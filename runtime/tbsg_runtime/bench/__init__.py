"""What `tbsg serve-bench` runs, measures and prints."""
