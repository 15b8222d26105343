"""What a job will need, worked out from its config and its models' config.json. All sizes are in bytes."""
