"""What runs in the caller: payloads, bulk sends and dead letters."""
