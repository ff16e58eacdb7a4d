"""What each rank does for RL rollouts: sleeping, and updating its weights in place."""
