"""What happens in the pool: a batch's run, and the recording of its outcomes."""
