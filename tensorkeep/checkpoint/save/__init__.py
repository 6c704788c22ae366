"""A save: plan, stage, write, commit. `pipeline` has it on one page."""
