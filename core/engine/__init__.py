"""The step loop, how a rank starts, and the process that a rank runs in."""
