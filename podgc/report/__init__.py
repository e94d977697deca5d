"""Explains a plan: the data and sentences of `report`, `explain` and `history`."""
