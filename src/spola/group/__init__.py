"""The ranks of a process group: finding and joining a job, agreeing, sharing hosts, and noticing a deadlock."""
