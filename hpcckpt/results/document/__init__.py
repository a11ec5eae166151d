"""A few kinds of block, and the three ways to show them: a terminal, HTML and Markdown."""
