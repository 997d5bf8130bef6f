"""The processes of a kvtier cluster and what they say to each other."""
