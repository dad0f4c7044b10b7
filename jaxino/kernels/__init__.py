"""The In-and-Out step, the implementations of `Kernel`, and their composition."""
