"""The results folder, and what people read: console, HTML, Markdown, CSV and JUnit XML."""
