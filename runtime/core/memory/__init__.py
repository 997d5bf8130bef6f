"""Which pages the device pool and the host pool hold, and the jobs and pins that keep them there."""
