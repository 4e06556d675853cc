"""The inputs of the calculator, estimated from a pilot study."""
