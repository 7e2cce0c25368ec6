"""How each named quantity is computed. A file here offers its own in a dict called `PROVIDERS`."""
