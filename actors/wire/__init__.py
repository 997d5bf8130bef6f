"""How actors reach each other and the supervisor, and what they say."""
