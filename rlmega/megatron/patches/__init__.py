"""Every patch to Megatron, with its reason."""
