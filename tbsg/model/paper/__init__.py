"""The paper's localiser and its losses."""
