"""The front end's side of the ranks: launching, watching and restarting them. No torch."""
