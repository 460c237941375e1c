"""Recorded results as a page, Markdown or text: the verdict first, and trends over many runs."""
