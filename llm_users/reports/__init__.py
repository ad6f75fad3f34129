"""The results folder, and what people read: the console, HTML pages and exports."""
