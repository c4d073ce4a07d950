"""Models and jobs from transformers, timm, diffusers, peft and sentence-transformers."""
