"""Show: figures, pages and the HTML report."""
