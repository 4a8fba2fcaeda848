"""Moments of any length, from how well each row matches a sentence. These loops are compiled by Numba.

`cues` describes spans, `picking` chooses among them, and `decode` goes from a query graph's output to seconds.
"""

MOST_MATCH = 7.0  # where a row's match levels off
