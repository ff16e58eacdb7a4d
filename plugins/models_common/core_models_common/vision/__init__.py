"""How each family takes images: `processors` for the front end, and `towers` for the ranks."""
