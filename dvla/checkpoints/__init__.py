"""The native checkpoint format, and importers for other tools' formats. `loading.read_checkpoint` reads any of them."""
