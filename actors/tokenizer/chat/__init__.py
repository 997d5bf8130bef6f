"""Chat requests and replies, in one form that the OpenAI and Anthropic routes share."""
