"""The page at the server's root: its static files, and the two routes that only it reads."""
