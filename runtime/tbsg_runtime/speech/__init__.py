"""What is said in a video: reading its subtitles, transcribing it, and finding words in either."""
