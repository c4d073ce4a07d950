"""From a transformers model to an engine's programs. A loaded engine imports none of this."""
