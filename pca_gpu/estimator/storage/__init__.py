"""A stored model: its named entries, which a model file and a pickle both hold."""
