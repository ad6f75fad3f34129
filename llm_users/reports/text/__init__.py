"""Sentences and tables as plain text, shared by the console, Markdown and HTML."""
