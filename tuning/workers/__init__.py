"""What runs the user's function: one trial, a loop of trials, and several processes of those."""
