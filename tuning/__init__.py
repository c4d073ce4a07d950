"""A hyperparameter tuner after Google Vizier (Golovin et al. 2017)."""
