"""Using a model: encodings, scoring in bounded memory, freezing and export."""
