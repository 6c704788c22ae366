"""A load: open, plan, fetch, place. `pipeline` has it on one page."""
