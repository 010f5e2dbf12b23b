"""`forgeway import`: trajectories that were made elsewhere, stored as episodes to fine-tune on. Private."""
