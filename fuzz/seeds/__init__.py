"""Small valid files of each format, made by code."""
