"""Study planning on top of the theory: compare, curve, tune, plan and their recommendations."""
