"""A model on Megatron: its mesh, layers, optimizer, offload and sharded state."""
