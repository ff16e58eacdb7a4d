"""The path from a request's images to the spans that the engine takes."""
