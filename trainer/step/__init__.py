"""The parts of a training step: its batch, objective, micro-batches and learning rate, looking ahead, and live tuning."""
