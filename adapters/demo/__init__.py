"""`forgeway demo`: an ordinary agent, a task that a 135M model can learn, and what is shown meanwhile. Private."""
