"""Every patch to another library, each with its reason."""
