"""The passes that store weights in narrow formats and multiply them as they are stored."""
