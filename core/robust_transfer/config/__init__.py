"""From files, dicts and overrides to one typed `Config`."""
