"""One file a pass. `pipeline.PASSES` puts them in order."""
