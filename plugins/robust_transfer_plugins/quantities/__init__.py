"""Quantities that several algorithms' bounds read. An algorithm's own lie beside it."""
