"""The controller actor: a cache behind a socket, and its client."""
