"""The front end of RL rollouts: sleep, weight updates, and the requests that wait for them."""
