"""What is fitted on data after training: confidence, and INT8 ranges."""
