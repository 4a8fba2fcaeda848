"""Video files: frames on a uniform clock, and clips cut from them."""
