"""A primitive that only tests register: narrow types, a device scale, unusual results and a list changed in place."""
