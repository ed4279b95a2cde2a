"""The worker's main process. All of it runs on the consumer's thread, but for the lease keeper."""
