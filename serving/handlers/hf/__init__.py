"""The handler behind `--hf`: a checkpoint of transformers, answering OpenAI's API."""
