"""Advantages, losses and KL, as pure functions of flat vectors that hold only the tokens that carry loss."""
