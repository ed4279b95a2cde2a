"""Workers under a seeded schedule of faults, and a check of the guarantees afterwards."""
