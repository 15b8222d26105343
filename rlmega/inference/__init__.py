"""The engines that generate, and the weight sync to them."""
