"""A decoder, and how it is loaded, adapted and exported."""
