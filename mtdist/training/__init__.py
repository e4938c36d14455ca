"""Training. `launch` runs in the process that the user starts; all the rest, in its workers."""
