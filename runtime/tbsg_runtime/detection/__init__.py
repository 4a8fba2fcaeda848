"""Scene graphs with boxes, from a bundle's detector and no torch."""
