"""Scene graphs: the stored format, the TBSG constructor and the `clip` source."""
