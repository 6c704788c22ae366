"""Work on stored checkpoints of any format, in bounded memory and without a framework."""
