"""Files: features, video, folders and atomic storage."""
