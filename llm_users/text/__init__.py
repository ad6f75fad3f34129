"""Text in and out: reading files as people save them, and writing what is safe and easy to read."""
