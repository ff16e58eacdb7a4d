"""The connector that keeps pages in host memory and on disk."""
