"""The step loop, how it is started, and how it runs as a child process."""
