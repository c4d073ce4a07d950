"""Model archives, in the formats of torch-model-archiver."""
