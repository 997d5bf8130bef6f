"""One chat request and one reply, whichever dialect they are spoken in."""
