"""Audio files, through soundfile."""
