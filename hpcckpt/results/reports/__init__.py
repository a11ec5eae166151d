"""The forms of a report: text, Markdown, CSV and HTML."""
