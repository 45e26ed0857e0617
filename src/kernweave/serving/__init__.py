"""The HTTP server of `kernweave serve`, for the clients of OpenAI and Anthropic."""
