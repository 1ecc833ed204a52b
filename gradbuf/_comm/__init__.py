"""Process groups, gradbuf's own communicators on them, and exchanges through their store."""
