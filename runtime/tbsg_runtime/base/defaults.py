"""Defaults that the command line shows in its help, so this imports nothing."""

MIN_SCORE = 0.08  # of the commands and the page; Python and HTTP calls get every moment unless they ask
HOST, PORT = "127.0.0.1", 8000
MAX_UPLOAD_MB = 2048
QUEUE = 128
